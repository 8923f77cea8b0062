"""Constraint propagation, for spaces whose valid points are too rare to hit by chance.

Knobs become cells (`layout`), and constraints become terms over them (`lowering`, `tracing`).
A `network` of those narrows the cells' domains, and `search` branches where it can do no more.

Propagation may keep an invalid point, but never drops a valid one. The user's own constraints
have the last word on each point.
"""
