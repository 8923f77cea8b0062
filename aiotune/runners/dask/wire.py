"""What passes between a host and a Dask worker. Pickles go out, and only JSON comes back."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import aiotune
from aiotune.core.errors import AiotuneError, InputError, first_leaf
from aiotune.core.timing import Timing
from aiotune.core.trial import Status, Trial
from aiotune.runners.protocol import BaselineFailed, StopSearch
from aiotune.tasks.fingerprint import python_version

PROTOCOL = 5  # Raise it when a message changes. Protocol 1 did not state its number.

Request = tuple[int, str, tuple[Any, ...]]  # A number, a method of `WorkerAgent`, its arguments.
CANCEL = "cancel"  # In place of a method: stop the call that has this number.
Standing = tuple[float | None, Sequence[Trial]]  # A task's cost to beat, and its leaders.


@dataclass(frozen=True)
class SessionConfig:
    """What a host asks of each worker for the length of one run."""

    workers: int | None
    memory_limit: int | None
    timing: Timing
    build_timeout: float
    run_timeout: float


def introduction() -> dict[str, Any]:
    """This process's versions and machine. Hosts ask any aiotune for it, so it must not move."""
    versions = {"Python": python_version(), "aiotune": aiotune.__version__, "protocol": PROTOCOL}
    return versions | {"host": platform.node(), "pid": os.getpid()}


def unpack_trial(fields: dict[str, Any]) -> Trial:
    fields["status"] = Status(fields["status"])
    return Trial(**fields)


def pack_error(error: BaseException) -> dict[str, Any]:
    error = first_leaf(error)
    if isinstance(error, BaselineFailed):
        return {"baseline": asdict(error.trial)}
    if isinstance(error, StopSearch):
        return {"text": str(error), "stop": error.reason}
    text = str(error) if isinstance(error, AiotuneError) else f"{type(error).__name__}: {error}"
    return {"text": text, "input": isinstance(error, InputError)}


def unpack_error(fields: dict[str, Any]) -> Exception:
    if "baseline" in fields:
        return BaselineFailed(unpack_trial(fields["baseline"]))
    if "stop" in fields:
        return StopSearch(fields["stop"], fields["text"])
    return (InputError if fields["input"] else AiotuneError)(fields["text"])
