"""What lets a keeper act: its copies, its authority to give leases, the marker, and its succession."""
