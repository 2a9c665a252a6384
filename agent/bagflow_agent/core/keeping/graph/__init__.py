"""The keeper's side of tasks that have parents in their own bag.

A task is released once its parents' successes are in the log, or earlier as a follower, which stays with its parents.
Each result says which values its task saw, and is recorded only if they are those of the parents' recorded results.

The log does not say which followers are out, so releasing one needs no commit. In return, blocked tasks wait out one
lease after a takeover.

Ready tasks start in the order of submission, so a script needs no more memory than it would alone. Starting the longest
path first gained almost nothing on recorded workflows.
"""
