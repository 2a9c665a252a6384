"""Serves clients' requests."""
