"""Finds the modules, packages and data files that Python code depends on, without running it."""
