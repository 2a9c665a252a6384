"""What a mirror shows: the home's listings, whose each path is, and the directory on disk."""
