"""Finds the variables of imported modules that a call can reach, so that their values travel with it."""
