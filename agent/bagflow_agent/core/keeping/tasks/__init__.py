"""The keeper's side of a task's lifecycle: release, claims, permits, results, and recovery when a holder is lost.

Leases keep two runs of a task from writing in a shared directory at once. Each beacon gives a lease to the tasks that
were claimed lately, and no keeper lets those start elsewhere until it ends. A holder pauses a task whose lease has
ended, so from then on a keeper may wait as long or as briefly as it likes.
"""
