"""Runs commands: in a shared directory, in a private one, or in a mirror."""
