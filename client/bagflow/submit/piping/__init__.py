"""Takes the blocks of `--pipe` to their tasks."""
