"""Connects the node to the outside: events go in, and effects are performed."""
