"""Temporary agents on this machine, for a user with no mesh."""
