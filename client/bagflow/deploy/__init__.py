"""Starts and stops agents on machines that other systems provide."""
