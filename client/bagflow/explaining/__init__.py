"""Why tasks wait or failed, worked out from what the mesh reports."""
