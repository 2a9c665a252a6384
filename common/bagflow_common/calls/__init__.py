"""The form in which Python calls and their surroundings travel from a client to a worker."""
