"""Tells a true winner from a lucky one. Pure Python statistics, with no I/O."""
