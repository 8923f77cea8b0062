"""The index spares reading files again, and yet misses no change to them."""

import collections
import gzip
import os
import shutil
import time
from pathlib import Path
from random import Random

import pytest

import aiotune as at
from aiotune.core.trial import Status
from aiotune.engine import warm_start
from aiotune.engine.serving import winners
from aiotune.records import folder_watch, index, log
from aiotune.records.neighbours import IndexEntry, Neighbours
from aiotune.records.record import RETRACTED, Record, TaskKey
from aiotune.records.workload_distance import workload_distance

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


def skip_unless_watched():
    watch = folder_watch.FolderWatch(Path())
    watch.changes()
    if watch.changes() is None:
        pytest.skip("This folder cannot be watched.")


async def test_a_start_looks_at_few_of_many_files_and_sees_a_retraction_in_any(monkeypatch):
    skip_unless_watched()
    monkeypatch.setattr(winners, "_MAX_UNASKED", 1)  # As in a service that has had many runs.
    async with at.Engine("r") as engine:
        await started(engine, 1)
        (first,) = log.files(Path("r"))
        for n in range(2, 600):
            Path(f"r/0{n}.jsonl").write_text(first.read_text().replace('"n":1}', f'"n":{n}}}'))
        for n in (1000, 1001):
            await started(engine, n, trials=1)
        looked, compared, stat = set(), [], os.stat
        monkeypatch.setattr(os, "stat", lambda path, **k: looked.add(str(path)) or stat(path, **k))
        monkeypatch.setattr(
            warm_start, "workload_distance", lambda *w: compared.append(w) or workload_distance(*w)
        )
        winner = next(r for r in log.read(Path("r/0300.jsonl"), pytest.fail) if r.trial.cost == 0)
        wrong = at.Trial(winner.trial.config, Status.WRONG_ANSWER, error="wrong")
        with Path("r/07.jsonl").open("a") as file:
            file.write(Record(winner.task_key, wrong, RETRACTED).to_line())
        (start,) = await started(engine, 300)
        assert (start.resumed, start.best) == ({"shape": 2}, {"shape": 1})
        assert start.guides == {"shape": 8} and len(compared) < 100
        assert await engine.best(shape(200)) == {"x": 1}
        assert len([path for path in looked if path.endswith(".jsonl")]) < 15


async def test_the_winners_of_one_large_run_are_read_once_for_all_its_tasks(reads, monkeypatch):
    monkeypatch.setattr(winners, "_MAX_UNASKED", 1)
    tasks = [at.Objective(lambda x: x, {"x": [1]}, name=f"t{n}") for n in range(8)]
    async with at.Engine("r", background=False) as engine:
        await engine.start(tasks, strategy="grid").result()
        assert [await engine.best(task) for task in tasks] == [{"x": 1}] * 8
    assert sum(reads.values()) <= 2


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_an_index_in_use_agrees_with_a_new_one_whatever_is_done_to_the_folder(
    seed, watched, monkeypatch
):
    if not watched:
        monkeypatch.setattr(folder_watch, "_LOCAL", ())
    random, folder = Random(seed), Path("r")
    folder.mkdir()

    def append(file):
        key = TaskKey("f", {"n": random.randrange(3)}, "d", {})
        with file.open("a") as text:
            text.write(Record(key, at.Trial({"x": 1}, Status.OK, random.random())).to_line())

    def link(file, make):
        append(target := Path(random.choice("ab")).absolute())
        file.unlink(missing_ok=True)
        make(target, file)

    def overflow(file):
        for _ in range(10_000 if watched and seed == 0 else 0):
            os.utime("r/.a"), os.utime("r/.b")
        append(file)

    changes = [
        append,
        append,
        lambda file: file.unlink(missing_ok=True),
        lambda file: file.write_text("damage\n"),
        lambda file: Path(f"{file}.gz").write_bytes(gzip.compress(line(1).encode())),
        lambda file: file.exists() and file.replace("r/0.jsonl"),
        lambda file: link(file, os.link),
        lambda file: link(file, os.symlink if os.name == "posix" else os.link),
        lambda _: append(Path(random.choice("ab"))),
        lambda _: (shutil.rmtree(folder), folder.mkdir()),
    ]

    def seen_by(records):
        warnings, tasks = [], {TaskKey("f", {"n": 0}, "d", {}).task}
        found = list(records.read_tasks(tasks, warnings.append))
        return found, warnings, records.near([("name", "f")], {"n": 1})

    kept = index.RecordIndex(folder)
    for step in range(60):
        random.choice(changes)(file := folder / f"{random.randrange(4)}.jsonl")
        if step == 30:
            Path("r/.a").touch(), Path("r/.b").touch()
            overflow(file)
        assert seen_by(kept) == seen_by(index.RecordIndex(folder))


@pytest.mark.parametrize("sizes", [1, 2, 3])
def test_the_neighbours_among_many_workloads_are_the_nearest_or_nearly(sizes):
    random, neighbours = Random(0), Neighbours()
    workloads = [{"n": [random.randint(1, 4096) for _ in range(sizes)]} for _ in range(630)]
    known = {}
    for position, workload in enumerate(workloads[30:]):
        entry = IndexEntry.of(Record(TaskKey("f", workload, "d", {}), at.Trial({}, Status.OK, 1)))
        neighbours.add(entry, ("", position))
        known[entry.workload] = workload
    found = least = 0
    for workload in workloads[:30]:
        near = neighbours.near([("name", "f")], workload)
        assert len(near) <= 64
        distances = {key: workload_distance(workload, other) for key, other in known.items()}
        found += sum(sorted(distances[entry.workload] for entry in near)[:4])
        least += sum(sorted(distances.values())[:4])
    assert found <= (1.1 if sizes > 1 else 1) * least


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
