"""Where a client's work goes: a standing mesh, temporary agents, or the agents of a name's local store."""
