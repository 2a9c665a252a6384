"""The `Executor`: its calls, their bag, and what agents ask of it."""
