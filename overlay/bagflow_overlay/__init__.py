"""Chooses an agent's neighbours and measures the round trips to them. It does no I/O and reads no clock."""
