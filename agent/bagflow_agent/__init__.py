"""One agent: a pure node, and the daemon and the simulator that drive it."""
