"""Plays bags through faults that a seed chooses, and checks the promises at every step.

`trial` ties it together: `drawing` makes the `plans`, `users` submit them to the `machines`, `storm` brings the faults,
and `promises` judges. `graphs`, `needs` and `pipelines` have the promises of those features.
"""
