"""Keeps two runs of a task from writing in a shared directory at once, without restarting it for a short silence.

Each beacon assures the tasks that were claimed lately: for a lease, no keeper lets them start elsewhere. A holder
pauses a task whose last assurance has run out, so a keeper may wait as long or as briefly as it likes after that.
"""
