"""Loads and runs a compiled model, with NumPy and the C runtime that the library holds."""
