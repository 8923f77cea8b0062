"""Advice in the terms that a task was written in: Python's, or those of a task file."""

from contextvars import ContextVar
from typing import Literal

Origin = Literal["python", "toml", "t1", "model"]

ORIGIN: ContextVar[Origin] = ContextVar("origin", default="python")
"""Where the task comes from that is being read in the host, or measured in a worker."""


def advice(python: str, toml: str, t1: str | None = None, *, origin: Origin | None = None) -> str:
    """The wording that fits. It is empty for a model's kernels, which the user did not write."""
    wordings = {"python": python, "toml": toml, "t1": toml if t1 is None else t1, "model": ""}
    return wordings[origin or ORIGIN.get()]


def marking_outputs(origin: Origin | None = None) -> str:
    """How to say that a kernel writes to an argument, in words that follow "mark it"."""
    roles = 'with role = "out" or "inout"'
    return advice("with inout() or out()", roles, 'with "AccessType": "ReadWrite"', origin=origin)
