"""Makes MPI programs keep to what was reserved for their task."""
