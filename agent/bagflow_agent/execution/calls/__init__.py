"""Python calls, run in warm worker processes.

`worker` and `outcomes` run in the workers, and import little so that a worker starts fast. The other
modules run in the agent, and never open a pickle.
"""
