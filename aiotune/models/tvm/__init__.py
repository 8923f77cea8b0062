"""Tuning in the spaces that TVM's MetaSchedule generates, for kernels that fit no template."""
