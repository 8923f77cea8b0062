"""What runs on the caller's event loop: budgets, scheduling and events."""
