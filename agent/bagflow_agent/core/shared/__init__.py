"""What all parts of a node use: its context and outbox, the protocol's intervals and sizes, and small helpers."""
