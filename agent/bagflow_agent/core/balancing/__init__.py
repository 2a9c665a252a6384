"""Which queued tasks go to which neighbour. See docs/scheduling.md."""
