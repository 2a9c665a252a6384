"""Applies what tasks did to files, wherever they ran, to the user's directory."""
