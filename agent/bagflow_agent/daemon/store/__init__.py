"""Drives the ledger and the content store, and moves blobs between agents."""
