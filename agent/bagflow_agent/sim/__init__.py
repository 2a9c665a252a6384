"""Drives many nodes in virtual time."""
