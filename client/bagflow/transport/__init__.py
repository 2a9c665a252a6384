"""A client's conversation with a mesh."""
