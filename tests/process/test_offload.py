"""Where offloaded work runs, and what cancellation does to it."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from aiotune.process.offload import DAEMON, HEAVY, HEAVY_URGENT, offload

pytestmark = pytest.mark.both_loops

variable = contextvars.ContextVar("variable")


@pytest.fixture(params=["default", "daemon", "heavy", "own"])
def executor(request):
    with ThreadPoolExecutor(1) as own:
        yield {"default": None, "daemon": DAEMON, "heavy": HEAVY, "own": own}[request.param]


async def test_a_call_runs_in_a_thread_with_the_callers_context(executor):
    variable.set("set")
    assert await offload(threading.get_ident, executor=executor) != threading.get_ident()
    assert await offload(variable.get, executor=executor) == "set"
    with pytest.raises(ZeroDivisionError):
        await offload(divmod, 1, 0, executor=executor)


async def test_a_cancelled_scope_waits_for_short_work():
    loop, cancelled, done = asyncio.get_running_loop(), threading.Event(), []

    def work():
        loop.call_soon_threadsafe(scope.cancel)
        loop.call_soon_threadsafe(loop.call_later, 0.05, cancelled.set)
        done.append(cancelled.wait(60))

    with anyio.CancelScope() as scope:
        await offload(work)
    assert done == [True]


@pytest.mark.parametrize("executor", [DAEMON, HEAVY])
async def test_cancelling_abandons_a_call_in_a_thread_that_cannot_block_the_exit(executor):
    loop, freed, threads = asyncio.get_running_loop(), threading.Event(), []

    def work():
        threads.append(threading.current_thread())
        loop.call_soon_threadsafe(scope.cancel)
        freed.wait(60)

    with anyio.CancelScope() as scope:
        await offload(work, executor=executor)
    freed.set()
    assert scope.cancelled_caught and threads[0].daemon


async def test_heavy_calls_run_in_order_but_for_urgent_ones(monkeypatch):
    monkeypatch.setattr("aiotune.process.offload._STALL_SECONDS", 60)
    started, freed, order = threading.Event(), threading.Event(), []
    first = asyncio.create_task(offload(lambda: started.set() or freed.wait(60), executor=HEAVY))
    await offload(started.wait, 60)
    executors = {"second": HEAVY, "third": HEAVY, "urgent": HEAVY_URGENT}
    rest = asyncio.gather(
        *(offload(order.append, key, executor=executors[key]) for key in executors)
    )
    await asyncio.sleep(0)
    freed.set()
    await asyncio.gather(first, rest)
    assert order == ["urgent", "second", "third"]


async def test_a_stalled_heavy_call_does_not_hold_up_the_next(monkeypatch):
    monkeypatch.setattr("aiotune.process.offload._STALL_SECONDS", 0.01)
    freed = threading.Event()
    calls = offload(freed.wait, 60, executor=HEAVY), offload(freed.set, executor=HEAVY)
    assert await asyncio.gather(*calls) == [True, None]
