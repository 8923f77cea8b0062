"""A model's kernels as tasks: their spaces and harnesses, and the choice among their records."""
