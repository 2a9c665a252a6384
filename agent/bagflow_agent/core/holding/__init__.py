"""The tasks that this agent holds: queueing, starting, handing over and reporting them. Start at `holding`."""
