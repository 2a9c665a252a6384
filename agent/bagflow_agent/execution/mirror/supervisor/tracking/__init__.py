"""What a task read and changed, and putting the mirror back afterwards."""
