"""The keeper's side of tasks that have parents in their own bag.

A task is released once its parents' successes are in the log, or earlier as a follower, which stays with its parents.
Each result says which values its task saw, and is recorded only if they are those of the parents' recorded results.
"""
