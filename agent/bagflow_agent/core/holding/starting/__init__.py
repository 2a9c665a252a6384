"""How held tasks start and end: the rules for all, and the runs of those that have no ranks."""
