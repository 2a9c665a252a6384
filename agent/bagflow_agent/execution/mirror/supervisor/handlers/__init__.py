"""Makes the mirror ready for each trapped system call."""
