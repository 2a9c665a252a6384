"""Who holds which files, and what fetching the others would cost."""
