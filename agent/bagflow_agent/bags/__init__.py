"""Pure: holding a bag's tasks, handing them over, and keeping its results."""
