"""Shows a task its submitter's files on a machine that does not have them, and finds out what it did to them."""
