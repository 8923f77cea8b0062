"""The index spares reading files again, and yet misses no change to them."""

import collections
import os
import time
from pathlib import Path

import pytest

import aiotune as at
from aiotune.core.trial import Status
from aiotune.records import index, log
from aiotune.records.record import Record, TaskKey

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


async def test_a_run_reads_only_its_own_files_and_its_nearest_hints_but_sees_every_change(reads):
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


@pytest.fixture
def files_read(monkeypatch):
    """Puts every file in the checkpoint, and lists those that are read."""
    monkeypatch.setattr(index, "UNCACHED_BYTES", 0)
    Path("r").mkdir()
    names, read = [], log.read_files

    def spy(paths, warn):
        names.extend(path.name for path in paths)
        return read(paths, warn)

    monkeypatch.setattr(log, "read_files", spy)
    return names


def line(cost, x=1):
    return Record(TaskKey("f", {}, "d", {}), at.Trial({"x": x}, Status.OK, cost), time=1).to_line()


def best():
    (winner,) = at.Best.load("r", device="d")
    return winner.cost


def test_only_new_files_are_read_and_the_folder_is_left_alone(files_read, caplog):
    Path("r/1.jsonl").write_text("junk\n" + line(5))
    assert best() == best() == 5
    Path("r/2.jsonl").write_text(line(4))
    assert best() == best() == 4
    assert files_read == sorted(os.listdir("r")) == ["1.jsonl", "2.jsonl"]
    assert caplog.text.count("line 1 was skipped") == 4


def test_no_change_goes_unseen(files_read):
    (file := Path("r/5.jsonl")).write_text(line(5))
    assert best() == 5
    before = file.stat()
    file.write_text(line(6))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert best() == 6
    Path("r/1.jsonl").write_text(line(2))
    assert best() == 2
    Path("r/1.jsonl").unlink()
    assert best() == 6
    with file.open("a") as text:
        text.write(line(3))
    assert best() == 3


def test_a_cache_that_is_damaged_or_cannot_be_written_does_no_harm(files_read, temporary_folder):
    Path("r/1.jsonl").write_text(line(0.125))
    best()
    (cache,) = temporary_folder.glob("*/standings/*")
    cache.write_text(cache.read_text().replace("0.125", "0.525"))
    assert best() == 0.125
    cache.unlink()
    cache.parent.rmdir()
    cache.parent.touch()
    assert best() == 0.125


def test_files_from_the_future_are_not_cached(files_read, monkeypatch):
    Path("r/1.jsonl").write_text(line(5))
    monkeypatch.setattr(time, "time", lambda: 0.0)
    assert best() == best() == 5 and len(files_read) == 2
