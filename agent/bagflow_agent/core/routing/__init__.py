"""Which bags exist, and the way to each keeper."""
