"""Digests of code and data that are the same in every process.

A value is hashed by `ValueWalk`, as in version 0.1. If it reaches more than that walk sees, such as
a module that it imports or a file that it reads, the digest covers that too.
"""

import platform
import sys
from collections.abc import Collection, Mapping, Sequence

from aiotune.process.environment import watched_files
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.dependencies.reach import Reach
from aiotune.tasks.dependencies.value_walk import ValueWalk


def digest(
    value: object,
    inputs: Mapping[str, Sequence[object]] | None = None,
    counted: Collection[str] = (),
) -> str:
    """`inputs` are what a function's parameters may be given, which may name files or modules.

    `counted` are packages whose versions are in another part of the fingerprint.
    """
    return survey(value, inputs, counted)[0]


def survey(
    value: object,
    inputs: Mapping[str, Sequence[object]] | None = None,
    counted: Collection[str] = (),
    *,
    portable: bool = False,
) -> tuple[str, Reach]:
    """A value's `digest`, and all that the value reaches.

    A `portable` digest never falls back on the hash of version 0.1, which changes when an instance
    of one of the user's classes is pickled.
    """
    walk = ValueWalk().add(value)
    reach = Reach(walk, inputs or {}, counted)
    watched_files.update(reach.dependencies.all_files())
    parts = reach.dependencies.parts()
    if not parts and not reach.hidden and not portable:
        return walk.hexdigest(), reach
    return ValueWalk(reach.relocate).add((value, reach.hidden, parts)).hexdigest(), reach


def dependencies_of(
    value: object, inputs: Mapping[str, Sequence[object]] | None = None
) -> Dependencies:
    """The modules and files that `digest` finds for a value."""
    return Reach(ValueWalk().add(value), inputs or {}).dependencies


def python_version() -> str:
    return f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}"
