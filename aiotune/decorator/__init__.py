"""`autotune`: a decorator that tunes a function at its first call with each key."""
