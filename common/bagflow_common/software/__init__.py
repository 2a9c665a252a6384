"""Describes a Python or conda environment, divides its files into packages, and packs those for agents."""
