"""Finds the trials that a dispatcher will lack: likely variants, at the workloads they would serve.

A dispatcher that is made from records sends a tuned workload only to a variant that passed there.
"""

from collections.abc import Sequence

import numpy as np

from aiotune.search.joint.member import Candidate, Member
from aiotune.search.surrogate.gp import Array
from aiotune.search.surrogate.workload_model import WorkloadModel, regrets
from aiotune.search.variants import select_variants

_MAX_GAIN = 1.0  # That of a check at a workload where no variant has passed.
_MIN_GAIN = 0.01


def likely_variants(
    model: WorkloadModel,
    members: Sequence[Member],
    configs: Sequence[Candidate],
    counts: Sequence[int],
) -> list[list[Candidate]]:
    """The variants that would serve `members` best, for each of `counts`."""
    table, weights = _regrets(model, members, configs), [member.weight for member in members]
    return [[configs[at] for at in select_variants(table, weights, count)] for count in counts]


def missing_checks(
    model: WorkloadModel, members: Sequence[Member], variants: Sequence[Candidate]
) -> list[tuple[Member, Candidate]]:
    """Each member's best variant, if it is untried and beats the tried; the most useful first."""
    checks = []
    for member, row in zip(members, _regrets(model, members, variants), strict=True):
        tried = np.array([variant.key in member.known for variant in variants], bool)
        if np.isfinite(row).any() and not tried[best := int(row.argmin())]:
            gain = min(row[tried].min(initial=np.inf) - row[best], _MAX_GAIN)
            if gain > _MIN_GAIN:
                checks.append((gain * member.weight, member, variants[best]))
    return [check[1:] for check in sorted(checks, key=lambda check: -check[0])]


def _regrets(
    model: WorkloadModel, members: Sequence[Member], configs: Sequence[Candidate]
) -> Array:
    """Measured where they are known, else predicted, and infinite where a config cannot serve."""
    table = model.predict([m.workload for m in members], [config.inputs for config in configs])
    for member, row in zip(members, table, strict=True):
        losses = np.array(list(member.losses.values()), float)
        measured = dict(
            zip(member.losses, regrets(np.zeros(len(losses), np.intp), losses), strict=True)
        )
        for at, config in enumerate(configs):
            row[at] = measured.get(config, row[at] if member.point(config) else np.inf)
    return np.where(np.isnan(table), np.inf, table)
