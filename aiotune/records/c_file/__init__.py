"""Writes a dispatcher as one C or C++ file. `writer.py` puts the parts together."""
