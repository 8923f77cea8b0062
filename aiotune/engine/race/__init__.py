"""Tells a true winner from a lucky one, since the least of many noisy costs is biased low.

`confirmation.py` races each task's finalists on a runner, by the rules in `race.py` and the
statistics in `estimates.py`. `drift.py` follows the machine's speed during the search. Constants
were chosen by hand, unless they name a method; benchmarks/true_winner.py measures the outcome.
"""
