"""Runs a search on a recorded space, on a virtual clock."""
