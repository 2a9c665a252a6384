"""What the client and the agent both use."""
