"""A task's lifecycle: the table of its states, the record of which task is in which, and the checks on both."""
