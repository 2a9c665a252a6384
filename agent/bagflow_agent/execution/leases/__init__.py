"""Keeps a task from writing in a shared directory once its keeper may have given it to another agent."""
