"""Finds the versions of tasks that may guide a task's search, without a look at all the others.

This is an approximate nearest-neighbour search on shifted Z-order curves (Chan, 2002). Versions
that may be related are grouped, and each group is kept in the order of its workloads along a curve.
A small group is returned whole, and where workloads have one size, the nearest are never missed.
"""

import bisect
import functools
import json
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from aiotune.records.record import IMPORTED, Record, TaskKey, VersionId
from aiotune.records.workload_distance import shape_and_sizes

ENOUGH_TRIALS = 32  # A version with fewer is a poorer guide. Chosen by hand.

_WINDOW = 32  # How many versions are taken from each curve.
_BITS, _FRACTION_BITS, _LARGEST_LOG = 30, 20, 300  # A size's logarithm, in fixed point.
_SHIFTS = (1 << _BITS) // 3, (2 << _BITS) // 3  # What one curve cuts apart, the other does not.

Age = tuple[str, int]  # A file's name, and a position in it. The later one is the greater.
Group = tuple[Any, ...]
_Point = tuple[str, int, Age, VersionId]  # It starts with a shape, and a place on the curve.

decode_fingerprint = functools.lru_cache(256)(json.loads)  # Many workloads share a fingerprint.


class IndexEntry(NamedTuple):
    """How much there is of one version of a task. The first four fields are its `VersionId`."""

    name: str
    workload: str
    device: str
    fingerprint: str
    knobs: tuple[str, ...]  # Those of its first record.
    trials: int = 0
    working: int = 0  # How many of the trials worked when they were written.

    @classmethod
    def of(cls, record: Record) -> Self:
        """The strings are interned, since a service keeps an entry for each run that it has had."""
        name, workload, device, fingerprint = map(sys.intern, record.task_key.version)
        return cls(name, workload, device, fingerprint, tuple(map(sys.intern, record.trial.config)))

    @property
    def version(self) -> VersionId:
        return self[:4]

    def groups(self, *, offered: bool) -> list[Group]:
        """The groups that it is in. Offered and imported records need only have the same knobs."""
        fingerprint, knobs = decode_fingerprint(self.fingerprint), frozenset(self.knobs)
        source = repr(fingerprint.get("source"))
        by_knobs = ("knobs", knobs) if offered or IMPORTED in fingerprint else (source, knobs)
        return [("name", self.name), ("source", source), by_knobs]


def groups_for(key: TaskKey, knobs: Iterable[str] | None) -> list[Group]:
    """The groups that may guide a task. With no `knobs`, its configs are generated."""
    source = repr(key.fingerprint.get("source", 0))
    if knobs is None:  # A generated config means nothing in another kernel.
        return [("source", source)]
    return [("name", key.name), (source, frozenset(knobs)), ("knobs", frozenset(knobs))]


class Neighbours:
    """Versions in which something works, by group and workload."""

    def __init__(self, *, offered: bool = False) -> None:
        self._offered = offered
        self._entries: dict[VersionId, tuple[Any, ...]] = {}
        """An age, then the rest of an entry, in a plain tuple, which garbage collection skips."""
        self._curves: dict[Group, dict[tuple[int, str, bool], list[_Point]]] = {}
        """Devices, and short searches, are kept apart, so that none crowds the others out."""

    def add(self, entry: IndexEntry, age: Age) -> None:
        self._entries[version := entry.version] = age, *entry[4:]
        for curve, point in self._points(version):
            bisect.insort(curve, point)

    def discard(self, version: VersionId) -> None:
        if version in self._entries:
            for curve, point in self._points(version):
                del curve[bisect.bisect_left(curve, point)]
            del self._entries[version]

    def near(self, groups: Iterable[Group], workload: Any) -> list[IndexEntry]:
        """Those of the groups' versions that are around this workload, the latest first."""
        found, places = set[VersionId](), _places(workload)
        for group in groups:
            for (shift, _, _), curve in self._curves.get(group, {}).items():
                # This is just after any with the same workload, the latest of which are last.
                after = bisect.bisect_right(curve, places[shift], key=lambda point: point[:2])
                start = max(min(after - _WINDOW // 2, len(curve) - _WINDOW), 0)
                found.update(point[-1] for point in curve[start : start + _WINDOW])
        return [*map(self._entry, sorted(found, key=self._entries.__getitem__, reverse=True))]

    def _entry(self, version: VersionId) -> IndexEntry:
        return IndexEntry._make(version + self._entries[version][1:])

    def _points(self, version: VersionId) -> Iterator[tuple[list[_Point], _Point]]:
        age, entry = self._entries[version][0], self._entry(version)
        groups = entry.groups(offered=self._offered)
        for shift, place in _places(json.loads(entry.workload)).items():
            point, kind = (
                (*place, age, version),
                (shift, entry.device, entry.trials < ENOUGH_TRIALS),
            )
            for group in groups:
                yield self._curves.setdefault(group, {}).setdefault(kind, []), point


def _places(workload: Any) -> dict[int, tuple[str, int]]:
    """By shift: the workload's shape, and the bits of its sizes' logarithms, interleaved."""
    shape, sizes = shape_and_sizes(workload)
    logs = [math.log2(size) if size > 0 else -1 for size in sizes]
    fixed = [int(max(-_LARGEST_LOG, min(log, _LARGEST_LOG)) * 2**_FRACTION_BITS) for log in logs]
    places = {}
    for shift in _SHIFTS:
        columns = zip(*(f"{coordinate + shift:0{_BITS}b}" for coordinate in fixed), strict=True)
        places[shift] = sys.intern(shape), int("0" + "".join(map("".join, columns)), 2)
    return places
