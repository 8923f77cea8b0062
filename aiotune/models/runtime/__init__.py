"""Loads and runs a compiled model. It needs TVM's runtime, but as a rule not its compiler."""
