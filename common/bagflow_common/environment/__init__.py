"""The environment variables of users, agents and tasks."""
