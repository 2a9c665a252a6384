"""The messages between the keepers of bags that come after one another.

A parent's keeper pushes news until the child's has it safe. Roll calls find what was lost with a keeper.

Pushing costs a step one more commit, but a blocked bag needs no timer and sends nothing. A missing parent skips no
task: a loss and a partition look alike, and a skip could stop a run on the other side.
"""
