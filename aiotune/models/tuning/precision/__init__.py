"""Chooses which of a float32 model's layers compute in int8."""
