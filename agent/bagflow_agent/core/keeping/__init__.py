"""The bags in this agent's ledger. For each of them, the agent is either the keeper or on standby."""
