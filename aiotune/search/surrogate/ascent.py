"""Maximises a function over the unit cube from several starts at once, by BFGS.

NumPy's cost here is in its calls, so each step scores all finite differences in one call, and all
the lengths of its line searches in another.
"""

from collections.abc import Callable

import numpy as np

from aiotune.search.surrogate.gp import Array

_STEPS = 10
_DIFFERENCE = 1e-5
_FIRST_LENGTH = 0.02
_LENGTHS = 2.0 ** np.array([4, 2.5, 1, 0, -1, -2.5, -4.5, -7])  # In units of the Newton step.
_SIDESTEPS = 24  # Random steps beside the line, with which a chain can slide along a constraint.
_TOLERANCE = 2e-3


def ascend(
    score: Callable[[Array], Array],
    starts: Array,
    movable: Array,
    allows: Callable[[int, Array], bool] | None,
    random: np.random.Generator,
) -> Array:
    """Where each chain ends. `starts` and `movable` are arrays of chains by axes.

    `score` maps an array of chains by trials by axes to one of chains by trials. `allows` tells
    whether a chain may go to a place, if any is forbidden.
    """
    x, (count, width) = starts.copy(), starts.shape
    identity = np.eye(width)
    probes = np.vstack([np.zeros(width), _DIFFERENCE * identity])
    inverse_hessians = np.zeros((count, width, width))
    has_curvature = np.zeros(count, bool)
    last_x, last_gradient = x.copy(), np.zeros_like(x)
    for _ in range(_STEPS):
        probed = score(x[:, None] + probes)
        gradient = (probed[:, 1:] - probed[:, :1]) / _DIFFERENCE
        free = movable & np.where(gradient > 0, x < 1, x > 0)
        gradient *= free
        for chain in range(count):
            s, y = x[chain] - last_x[chain], (last_gradient[chain] - gradient[chain]) * free[chain]
            if (curvature := s @ y) > 1e-12:
                known = inverse_hessians[chain]
                known = known if has_curvature[chain] else identity * curvature / (y @ y)
                turn = identity - np.outer(s, y / curvature)
                inverse_hessians[chain] = turn @ known @ turn.T + np.outer(s, s / curvature)
                has_curvature[chain] = True
            elif not s.any() or not has_curvature[chain]:
                length = np.linalg.norm(gradient[chain]) + 1e-12
                inverse_hessians[chain] = identity * _FIRST_LENGTH / length
        direction = np.einsum("cij,cj->ci", inverse_hessians, gradient) * free
        moves = _LENGTHS[:, None] * direction[:, None]
        if allows is not None:
            sizes = 10 ** random.uniform(-3, -0.7, (count, _SIDESTEPS, 1))
            sidesteps = sizes * random.standard_normal((count, _SIDESTEPS, width))
            moves = np.concatenate([moves, sidesteps * movable[:, None]], axis=1)
        trials = (x[:, None] + moves).clip(0, 1)
        gains = score(trials) - probed[:, :1]
        last_x, last_gradient, largest = x.copy(), gradient, 0.0
        for chain, order in enumerate(np.argsort(-gains, axis=1)):
            for trial in order[gains[chain, order] > 0]:
                if allows is None or allows(chain, trials[chain, trial]):
                    x[chain], largest = trials[chain, trial], max(largest, gains[chain, trial])
                    break
        if largest < _TOLERANCE and allows is None:
            break
    return x
