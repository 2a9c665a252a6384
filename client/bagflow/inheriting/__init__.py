"""What the client must know of the files that the steps before a bag leave to it.

A step's log holds none of those files, so nothing is stored twice. In return, a parent cannot be forgotten while a step
needs it, and placement does not know where its outputs are.
"""
