"""What a task takes from the user's shell, and what its own shell has to do."""
