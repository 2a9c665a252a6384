"""The public clients and bags, and the work behind their methods."""
