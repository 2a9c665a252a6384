"""The messages between the keepers of bags that come after one another.

A parent's keeper pushes news until the child's has it safe. Roll calls find what was lost with a keeper.
"""
