"""The tasks that wait on this agent, and the choice of those that start or move."""
