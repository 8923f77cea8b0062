"""`xgb` for a group: the workloads of one kernel are searched together, under one cost model.

Read `member`, `search` and `shortlist`, in that order. Judge a change with
benchmarks/workloads_replay.py, and its price with benchmarks/workloads_cost.py.
"""
