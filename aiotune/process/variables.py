"""Changes to this process's environment variables, which a set-up hands on to its candidate."""

import contextlib
import os
from collections.abc import Iterator, Mapping

Changes = Mapping[str, str | None]
"""Each variable's new value, or None if it is unset."""


def changes_since(before: Mapping[str, str]) -> Changes:
    now = dict(os.environ)
    return {name: now.get(name) for name in {*before, *now} if now.get(name) != before.get(name)}


@contextlib.contextmanager
def changed_variables(changes: Changes) -> Iterator[None]:
    """Make the changes. At the end, undo them and any others that the block has made."""
    before = dict(os.environ)
    try:
        _apply(changes)
        yield
    finally:
        _apply({name: before.get(name) for name in changes_since(before)})


def _apply(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
