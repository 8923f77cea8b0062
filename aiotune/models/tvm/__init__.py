"""The pipeline on TVM's Relax and its virtual machine, in which MetaSchedule generates each space.

It serves GPUs, `--no-templates`, `TVMKernel`, MetaSchedule's databases and version 1 libraries.
TVM's RPC, by which boards are reached, is here too.
"""
