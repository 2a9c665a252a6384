"""What comes to a keeper and leads to entries: clients' requests, holders' reports, and other keepers' logs."""
