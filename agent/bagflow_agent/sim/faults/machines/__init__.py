"""The parts of a simulated mesh that can fail."""
