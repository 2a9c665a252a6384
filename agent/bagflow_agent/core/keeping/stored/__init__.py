"""All the bags in one ledger, and whether each is kept, on standby or at rest."""
