"""Rewrites a Relax function so that its float32 operators become layers for the templates.

`reading` turns operators into nodes, `folding` merges batch norms into weights, `grouping` fuses,
and `placing` chooses how each array lies and writes Relax again. What no template fits stays as it
was, for TVM to lower.
"""
