"""Ask/tell search strategies and their models. They do no I/O, and run in the search worker.

Read `protocols`, `knob_space` and `strategies.base` first, then `strategies.bayesian`, the default.
`strategies.gaussian` takes its place for continuous knobs and fronts, and helps it with limits.
`joint` searches the workloads of one kernel together.

Unless its comment says more, a constant here was chosen by hand, and has no derivation. The search
was developed on the twelve recorded GPU spaces of docs/benchmarks.md. Judge a change with
benchmarks/search_replay.py, on at least 30 seeds, and its price with benchmarks/search_cost.py.
"""
