"""Run a bag of independent tasks on whatever machines you have."""
