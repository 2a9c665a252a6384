"""One agent's decisions, with no I/O, clock or global randomness. Start at `node`."""
