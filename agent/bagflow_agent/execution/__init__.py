"""Runs tasks in other processes. No gRPC in here."""
