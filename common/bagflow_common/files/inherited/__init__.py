"""The files that the tasks of earlier steps leave to a later task."""
