"""What the page knows of the mesh. Nothing is asked unless a browser wants it, however many do."""
