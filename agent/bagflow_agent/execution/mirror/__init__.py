"""Shows a task its submitter's files on a machine that does not have them, and finds out what it did to them.

Paths appear when they are looked up, so a tree of a million files costs nothing until it is listed. An agent without
seccomp refuses the bag. Copying the directory instead would send secrets that no task reads, and could not tell when a
task reaches outside it.
"""
