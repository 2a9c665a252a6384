"""What a holder does when its tasks fail or hang: it looks for the cause, and lets other agents take over.

`keeping/health` has the keeper's side, which compares the agents.
"""
