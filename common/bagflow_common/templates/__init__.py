"""Commands and paths with placeholders."""
