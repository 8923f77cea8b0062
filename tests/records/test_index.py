"""An engine that has had many runs reads, and keeps, only what the next one needs."""

import asyncio
import collections
import functools
import threading
from pathlib import Path

import pytest

import aiotune as at
from aiotune.engine.serving import winners
from aiotune.process.offload import HEAVY, offload
from aiotune.records import log

QUICK = {"trials": 2, "strategy": "grid"}


def shape(n):
    return at.Objective(lambda x: abs(x - 1), {"x": range(9)}, name="shape", workload={"n": n})


async def started(engine, n, **options):
    run = engine.start(shape(n), **QUICK | options)
    await run.result()
    return [event async for event in run.events() if isinstance(event, at.RunStarted | at.Notice)]


@pytest.fixture
def reads(monkeypatch):
    counts, read = collections.Counter(), log.read
    monkeypatch.setattr(log, "read", lambda path, warn: counts.update([path]) or read(path, warn))
    return counts


async def test_a_run_reads_only_its_own_files_and_its_nearest_kin_but_sees_every_change(reads):
    async with at.Engine("r") as engine:
        for power in range(10):
            await started(engine, 2**power)
        await started(engine, 1)
        files = log.files(Path("r").absolute())
        reads.clear()
        (start,) = await started(engine, 16)
        assert (start.resumed, start.guides) == ({"shape": 2}, {"shape": 8})
        assert reads == dict.fromkeys(files[2:7], 1)

        lines = files[0].read_text().replace('"n":1}', '"n":3}')
        with files[9].open("a") as file:  # As another process may.
            file.write(f"damage\n{lines}")
        for _ in range(2):
            start, notice = await started(engine, 3)
            assert start.resumed == {"shape": 2} and "was skipped" in notice.message
        assert "was skipped" in (await started(engine, 1))[1].message
        files[9].unlink()
        (start,) = await started(engine, 3)
        assert start.resumed == {"shape": 0}


async def test_winners_that_nobody_asks_for_are_left_to_the_records(monkeypatch):
    monkeypatch.setattr(winners, "_UNASKED_KEPT", 2)
    async with at.Engine("r", background=False) as engine:
        assert await engine.best(shape(0)) is None
        for n in range(6):
            await started(engine, n)
        assert len(engine._serving._standings) == 3
        for task in map(shape, (0, 1, 5)):
            assert await engine.best(task) == {"x": 1}


async def test_heavy_work_shares_a_thread_and_is_dropped_if_cancelled_in_the_queue(monkeypatch):
    monkeypatch.setattr("aiotune.process.offload._STALL_SECONDS", 60)
    freed, ran = threading.Event(), []

    def queue(work):
        return asyncio.create_task(offload(work, executor=HEAVY))

    first, dropped = queue(lambda: freed.wait(60)), queue(lambda: ran.append(1))
    others = [queue(threading.current_thread) for _ in range(8)]
    await asyncio.sleep(0)
    dropped.cancel()
    await asyncio.wait([dropped])
    freed.set()
    assert len(set(await asyncio.gather(*others))) == 1
    assert await first and not ran


async def test_a_first_call_for_the_best_does_not_wait_behind_runs_that_are_starting(monkeypatch):
    monkeypatch.setattr("aiotune.process.offload._STALL_SECONDS", 60)
    under_way, behind = threading.Event(), threading.Event()
    async with at.Engine("r", background=False) as engine:
        waits = (functools.partial(one.wait, 60) for one in (under_way, behind))
        ahead = asyncio.gather(*(offload(one, executor=HEAVY) for one in waits))
        asking = asyncio.create_task(engine.best(shape(1)))
        for _ in range(3):  # Until it is in the queue.
            await asyncio.sleep(0)
        under_way.set()
        try:
            assert await asyncio.wait_for(asking, 30) is None
        finally:
            behind.set()
            await ahead
