"""Links to other agents, and questions to those that are not neighbours."""
