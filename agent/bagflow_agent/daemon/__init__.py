"""Drives a node with asyncio and gRPC."""
