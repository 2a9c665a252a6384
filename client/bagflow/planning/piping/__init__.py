"""`--pipe`: a stream is cut into blocks, and each is the standard input of a task."""
