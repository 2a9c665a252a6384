"""Predicting run times. See docs/resources.md."""
