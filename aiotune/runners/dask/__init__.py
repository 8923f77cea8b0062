"""Measures on a Dask cluster.

On the host, `cluster.py` connects to each worker, and groups them by model of device; each group
is a `Runner` (`device_group.py`). Calls go through `rpc.py`, in the formats of `wire.py`, to an
agent on each worker (`agent.py`), which plans the tasks (`bundle.py`) and holds a local runner.
"""
