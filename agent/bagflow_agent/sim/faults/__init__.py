"""Plays a bag through faults that a seed chooses, and checks the promises at every step."""
