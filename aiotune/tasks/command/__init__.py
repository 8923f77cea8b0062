"""`Command`: tunes any program, which is built and run in a folder of each candidate's own."""
