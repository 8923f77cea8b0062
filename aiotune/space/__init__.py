"""Knobs and constraints. Pure Python, so that the host can use them without NumPy."""
