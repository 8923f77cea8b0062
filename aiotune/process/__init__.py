"""Worker processes, locks and threads. This package knows nothing of tuning.

The host leases a `Child` from a `Pool`, and calls a method of a `Payload` in it. Each child is two
processes: a `supervisor`, which kills the whole process tree, and the worker (`worker_main`).
"""
