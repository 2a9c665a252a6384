"""A bag's log, the state that follows from it, and how two ledgers exchange it."""
