"""Steps the node, performs its effects, and tells it how its runs go."""
