"""MERGED: say what this package holds."""
