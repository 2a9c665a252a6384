"""The SQLite ledger and the content store."""
