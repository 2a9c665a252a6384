"""Plays bags through faults that a seed chooses, and checks the promises at every step.

`trial` ties it together: `drawing` makes the `plans`, `storm` brings the faults, `client` plays the users, and
`promises` judges. `machine`, `runner`, `network` and `frames` are the parts of a mesh that can fail.
"""
