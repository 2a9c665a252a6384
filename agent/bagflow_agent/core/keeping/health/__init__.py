"""The keeper's comparison of a bag's agents: which fail tasks that others do not, and which tasks are overdue."""
