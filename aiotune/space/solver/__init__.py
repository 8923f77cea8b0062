"""A finite-domain constraint solver, which samples, enumerates and repairs a space's valid points.

A point gives each knob a position, and is valid if the user's constraints hold there. Callers use
only `components`, which splits a space into independent parts. An ordinary space needs only:

    backtracking        rejection sampling and plain backtracking
    repair              local search from an invalid point to a valid one

Where those keep failing, a component imports `propagation`, the entry to all the rest:

    encoding            a knob becomes integer variables, each with a `domain` of codes
    lowering            a constraint becomes rules: trees (`term`) that must be true
    symbolic_execution  finds the term of a Python function, by calling it with symbols
    network             holds the variables and rules, and propagates to a fixpoint
    filtering           narrows the domains of one rule, by `interval` arithmetic
    linear              refutes linear rules that filtering cannot
    search              branches where propagation stops, and mixes the draws towards uniform

Propagation may keep an invalid point, but never drops a valid one: every point is tested by the
user's own constraints in the end. A search yields None at each dead end, so that its caller can
bound it. Limits on effort are chosen by hand, and mostly count steps, so that a seed repeats.
"""
