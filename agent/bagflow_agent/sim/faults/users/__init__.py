"""Simulated users, who submit, follow and steer the bags."""
