"""Shows a run's progress: on a terminal, in a pipe or in a notebook."""
