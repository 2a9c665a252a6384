"""The bags in this agent's ledger, each kept here or held as a copy."""
