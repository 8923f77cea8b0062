"""Holds today's code to what earlier releases stored and offered. See make_fixtures.py."""
