"""Pure: where queued tasks should move, and which starts next."""
