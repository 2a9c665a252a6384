"""The bags that hold an Executor's calls, one for each set of needs: what is sent, what comes back, and cancelling."""
