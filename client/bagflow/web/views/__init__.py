"""A handler for each address."""
