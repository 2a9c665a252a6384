"""Holds a process at each system call that names a file, until a supervisor lets it go on.

This is seccomp's user notification, which needs Linux 5.5 and no privileges. Only the standard library is imported.
"""
