"""Calls to a builder or a harness in a worker, each with its timeout and its kinds of failure."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import anyio

from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.trial import Failure, Status
from aiotune.process.child import Child, ChildDied, RemoteError
from aiotune.process.payload import Payload
from aiotune.process.pool import Pool
from aiotune.runners.local.blame import require_sound_system
from aiotune.runners.protocol import MeasureOptions, StopSearch

_IMPORT_SECONDS = 30.0  # Allowed for a worker's imports, on top of the user's timeouts.


class WorkerCrashed(Failure):
    """The worker died, which need not be the fault of its candidate."""


class CompileFailed(Failure):
    """The code does not compile, so it would fail with any other sizes and arguments too."""


class WorkerTime:
    """The time that a candidate has cost. Time in a pool is divided by the pool's size."""

    seconds = 0.0

    @contextlib.contextmanager
    def charge(self, pool: Pool) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += (time.perf_counter() - start) / pool.size


async def run_step(
    child: Child,
    payload: Payload,
    method: str,
    arguments: Sequence[Any],
    stage: str,
    options: MeasureOptions,
) -> Any:
    """Run one step of a candidate under its stage's timeout. Raises `Failure` if it fails."""
    try:
        return await _call(child, payload, method, arguments, stage, options)
    except (Failure, RemoteError) as error:
        # The only path among the arguments is a build's folder, or the artifact in that.
        # A `Probe` is an instance of `str` too.
        path = next((argument for argument in arguments if type(argument) is str), None)
        folder = path if path is None or method == "build" else os.path.dirname(path)
        await require_sound_system(str(error), folder, building=stage == "build")
        if isinstance(error, RemoteError):  # It is ours, and not the candidate's.
            raise AiotuneError(f"A {stage} worker failed: {error.explain()}") from None
        raise


async def _call(
    child: Child,
    payload: Payload,
    method: str,
    arguments: Sequence[Any],
    stage: str,
    options: MeasureOptions,
) -> Any:
    limit = options.build_timeout if stage == "build" else options.run_timeout
    try:
        with anyio.fail_after(limit):
            reply = await child.call(payload, method, *arguments)
    except TimeoutError:
        message = f"the {stage} took more than {limit:g} s, the limit set by {stage}_timeout"
        raise Failure(Status.TIMEOUT, f"{message}\n{child.output}".strip()) from None
    except ChildDied as death:
        raise WorkerCrashed(Status.CRASHED, str(death)) from None
    child.tainted |= reply.get("replace_worker", False)  # It left a busy thread behind.
    if reply["status"] == Status.OK:
        return reply
    if reply.get("corrupted"):
        child.kill()
    kind = CompileFailed if reply.get("compile_failed") else Failure
    raise kind(Status(reply["status"]), reply["error"], reply.get("metrics"))


async def reserve_device(child: Child, payload: Payload, options: MeasureOptions) -> None:
    """Wait for a shared device. No candidate's timeout counts the wait, and none is blamed."""
    wait_limit = options.build_timeout + options.run_timeout
    try:
        with anyio.fail_after(wait_limit + _IMPORT_SECONDS):
            why_not = await child.call(payload, "reserve", options.run_timeout + 1, wait_limit)
    except TimeoutError:
        why_not = "the device does not answer"
    except (ChildDied, RemoteError) as error:
        why_not = f"the device cannot be had: {error}"
    if why_not is not None:
        raise StopSearch("no_workers", f"The search stops, as {why_not}. The same call resumes it.")


async def open_payload(
    child: Child, task: str, payload: Payload, doing: str, options: MeasureOptions
) -> Any:
    """Load a harness or a builder. What goes wrong here is the task's fault, not a candidate's."""
    limit = options.build_timeout + options.run_timeout + _IMPORT_SECONDS
    try:
        with anyio.fail_after(limit):
            return await child.call(payload, "open")
    except TimeoutError:
        raise InputError(
            f"{task}: {doing} took more than {limit:g} s. Raise build_timeout (--build-timeout) "
            "to allow more."
        ) from None
    except ChildDied as death:
        await require_sound_system(str(death), None, building=False)
        raise InputError(f"{task}: a worker died {doing}: {death}") from None
    except RemoteError as error:
        child.forget(payload)  # It must not pass for open.
        await require_sound_system(str(error), None, building=False)
        raise InputError(f"{task}: {error.explain()}") from None
