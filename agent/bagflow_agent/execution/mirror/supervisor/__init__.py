"""The process that answers a mirror's trapped calls. It imports only the standard library, and never waits.

A path is absolute, as at home, and leads through no link. The root is the empty path.
"""
