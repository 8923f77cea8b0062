"""The Pareto front of points whose coordinates are losses, so that less of each is better."""

from collections.abc import Sequence
from operator import le


def covers(point: Sequence[float], other: Sequence[float]) -> bool:
    """Whether `point` is at least as good as `other` in every coordinate (weak dominance)."""
    return all(map(le, point, other))


def dominates(point: Sequence[float], other: Sequence[float]) -> bool:
    """Whether `point` is at least as good as `other` in every coordinate, and better in one."""
    return covers(point, other) and not covers(other, point)


def non_dominated(points: Sequence[Sequence[float]]) -> list[int]:
    """The indices of the points that no other dominates, in lexicographic order of the points.

    Equal points are all kept. With two coordinates this takes one sort, and with more, time in
    proportion to the points times the front.

    >>> non_dominated([(3, 1), (2, 2), (3, 3), (1, 4), (2, 2)])
    [3, 1, 4, 0]
    """
    rows = [tuple(point) for point in points]
    front: list[int] = []
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        row = rows[index]
        # Only an earlier point can dominate. In a plane, the latest on the front is the lowest.
        rivals = front[-1:] if len(row) <= 2 else reversed(front)
        if (front and rows[front[-1]] == row) or not any(covers(rows[at], row) for at in rivals):
            front.append(index)
    return front
