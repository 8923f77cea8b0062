"""Measures on a Dask cluster.

On the host, a `Cluster` keeps a `Line` to each worker, and forms a `Crew` for each model of device.
On a worker, the `desk` answers those lines, each with an `Outpost` that holds a local runner.
"""
