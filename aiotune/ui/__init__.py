"""Shows progress and results: in a terminal, a notebook, the HTML report and the dashboard."""
