"""Surrogate models and acquisition. These need NumPy, so strategies import them late."""
