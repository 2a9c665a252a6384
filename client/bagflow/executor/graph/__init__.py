"""Calls that take futures as arguments, and the large values that stay on the mesh."""
