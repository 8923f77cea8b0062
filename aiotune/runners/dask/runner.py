"""`DaskRunner`, which says where a cluster is, and connects to it."""

import asyncio
import contextlib
import importlib
import importlib.util
import logging
import math
import sys
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any

from aiotune.core.errors import InputError, require_amount
from aiotune.core.imports import require_extra
from aiotune.process.offload import DAEMON, offload, uninterrupted

CONNECT_SECONDS = 10.0

_in_own_client = ContextVar("in_own_client", default=False)


class DaskRunner:
    """Has candidates built and measured by the workers of a Dask cluster.

    `scheduler` is a `distributed.Client`, one of Dask's cluster objects, or an address such as
    `"tcp://host:8786"`. What you pass in stays yours to close. `wait` is how many seconds a run
    waits while it has no worker, at its start or later.
    """

    def __init__(self, scheduler: Any, *, wait: float = 60.0) -> None:
        require_extra("A cluster", "dask", "distributed")
        address = getattr(scheduler, "scheduler_address", scheduler)
        if not _is_client(scheduler) and not (isinstance(address, str) and address.strip()):
            raise InputError(
                "A runner is a DaskRunner, a Dask Client or cluster, or a scheduler's address "
                f"such as 'tcp://host:8786', not {scheduler!r}."
            )
        if wait != math.inf:
            require_amount("wait", wait, zero=True)
        self._scheduler = scheduler
        self._wait = float(wait)

    def __repr__(self) -> str:
        return f"DaskRunner({self._scheduler!r}, wait={self._wait:g})"


def wait_seconds(runner: DaskRunner) -> float:
    return runner._wait


@contextlib.asynccontextmanager
async def connect(runner: DaskRunner) -> AsyncIterator[Any]:
    """Give a client that works on this event loop: the user's if it does, or a new one."""
    given = runner._scheduler
    if _is_client(given):
        if given.status in ("closing", "closed"):
            raise InputError("The Dask client is closed. Keep it open until the run has ended.")
        if given.asynchronous:
            yield await given if given.status != "running" else given
            return
        address = given.scheduler.address
    else:
        address = getattr(given, "scheduler_address", given)
    with _quiet():
        client = await _new_client(address, getattr(given, "security", None))
    try:
        yield client
    finally:
        with _quiet():
            await uninterrupted(_close(client))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drop the errors that a client of ours logs in the tasks that it starts in this block.

    They are tracebacks of a lost connection, which the run reports in its own words.
    """
    for name in ("distributed.client", "distributed.batched", "distributed.core"):
        logging.getLogger(name).addFilter(_is_worth_logging)
    token = _in_own_client.set(True)
    try:
        yield
    finally:
        _in_own_client.reset(token)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not (_in_own_client.get() and (record.exc_info or record.levelno >= logging.ERROR))


def _is_client(value: object) -> bool:
    kind = getattr(sys.modules.get("distributed"), "Client", None)
    return kind is not None and isinstance(value, kind)


async def _new_client(address: str, security: Any) -> Any:
    distributed = await offload(importlib.import_module, "distributed", executor=DAEMON)
    client = None
    try:
        client = distributed.Client(
            address,
            security=security,
            timeout=CONNECT_SECONDS,
            asynchronous=True,
            set_as_default=False,
            name="aiotune",
        )
        # Dask's own limit does not cover a server that accepts, and then says nothing.
        async with asyncio.timeout(CONNECT_SECONDS + 1):
            return await client
    except BaseException as error:
        if client is not None:
            await uninterrupted(_close(client))
        if not isinstance(error, Exception):
            raise
        cause = str(error.__cause__ or error).rpartition(">: ")[2] or "it does not answer"
        raise InputError(
            f"Cannot reach a Dask scheduler at {address}: {cause.rstrip('.')}. Start one with "
            "`dask scheduler`, which prints its address. A tls:// one needs certificates too."
        ) from error


async def _close(client: Any) -> None:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(CONNECT_SECONDS):
            await client.close()
