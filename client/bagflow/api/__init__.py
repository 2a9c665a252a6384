"""The public clients and bags, and the records that they return."""
