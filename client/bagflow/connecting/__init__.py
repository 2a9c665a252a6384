"""Which mesh a client talks to, and which session serves a bag."""
