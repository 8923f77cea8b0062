"""Results to look at: in a notebook, as a report, or on the dashboard."""
