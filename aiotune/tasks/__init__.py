"""The kinds of task, one to a file. Each turns itself into a `Plan` that a runner can measure."""
