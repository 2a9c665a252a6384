"""What the client must know of the files that the steps before a bag leave to it."""
