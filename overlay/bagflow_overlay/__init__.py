"""Pure: who an agent's neighbours are, how far away, and how that graph is built."""
