"""What each call of a named Executor depends on. A worker runs many calls, and may carry what one read to the next."""
