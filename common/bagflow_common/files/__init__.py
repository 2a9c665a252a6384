"""Looking at a user's files, and which of them tasks may see."""
