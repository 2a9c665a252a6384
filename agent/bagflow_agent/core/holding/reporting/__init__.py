"""What a holder tells the keeper: claims and results, and the failures that it keeps back or counts."""
