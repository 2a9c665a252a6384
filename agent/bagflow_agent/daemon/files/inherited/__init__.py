"""What a task of a later step sees: its home, with the changes of the tasks before it."""
