"""Turns a pickled call back into objects, in a worker."""
