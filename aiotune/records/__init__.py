"""The append-only log of trials, and the look-up of winners. docs/records.md has the format."""
