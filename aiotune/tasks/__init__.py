"""What can be tuned. Each kind of task has a folder, with its task, builder and harness."""
