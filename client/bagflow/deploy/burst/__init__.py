"""`burst`: grows a mesh from pools while its backlog is long."""
