"""The agent as a process on a machine: its state directory, its sensors, and what makes it leave."""
