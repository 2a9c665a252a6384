"""The rules for choosing neighbours."""
