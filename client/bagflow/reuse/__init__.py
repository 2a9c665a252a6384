"""Decides which successes of a name's earlier bags stand for the tasks of a new one."""
