"""Python calls, run in warm worker processes.

`pool`, `batch`, `process`, `client_link`, `arguments` and `encryption` live in the agent and never open a
pickle. The other modules live in the workers, and import little so that a worker starts fast.
"""
