"""Drives a node with asyncio and gRPC. `wiring` builds the parts, and `main.run_agent` is the way in from outside."""
