"""Pickles calls and their outcomes."""
