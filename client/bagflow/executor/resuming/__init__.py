"""`Executor(name=...)`: saves each successful call on the client's machine, and reuses it in a later run."""
