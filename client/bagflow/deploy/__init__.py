"""Starts and stops agents on machines that other systems provide. The command line uses only `commands`."""
