"""What a client does so that agents without its directory have what its tasks read."""
