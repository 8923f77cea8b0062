"""What the child processes run. All of it is synchronous, and returns only JSON values."""
