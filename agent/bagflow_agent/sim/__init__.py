"""Drives many real nodes in virtual time, with stand-ins for the network, the disks and the tasks.

`simulation` runs one bag on a healthy mesh, to measure scheduling. `faults` checks the promises under faults.
"""
