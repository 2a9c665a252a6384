"""The mesh key, and TLS made from it."""
