"""Which queued tasks go to which neighbour. See docs/design/scheduling.md."""
