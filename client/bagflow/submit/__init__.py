"""Hands a bag to a mesh, with the files that agents without the client's directory need."""
