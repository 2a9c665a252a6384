"""What each task of a named bag reads and writes, so that its success is reused only while that holds."""
