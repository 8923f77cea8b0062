"""`Function` and `Objective`: Python functions, judged by their time or by what they return."""
