"""Plays bags through faults that a seed chooses, and checks the promises at every step.

`trial` ties it together: `drawing` makes the `plans`, `storm` brings the faults, `client` and `executor` play the
users, and `promises`, `graphs` and `pipelines` judge.
`machine`, `runner`, `network` and `frames` are the parts of a mesh that can fail.
"""
