"""What the harnesses of all kinds of task share, to check and time candidates in a run worker."""
