"""Gives a bag's tasks the submitter's packages, and the environment that `--setup` leaves."""
