"""Ways to compute a layer on a CPU, each with a few knobs and an estimate of its cycles.

They write TIR through the `Code` that they are handed, so that none has to import TVM.
"""
