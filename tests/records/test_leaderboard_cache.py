"""Whatever happens to a folder, its cached standings are those that a full reading gives."""

import os
import random
import time
from pathlib import Path

import pytest

import aiotune as at
from aiotune.core.trial import RaceStats, Status
from aiotune.records import leaderboard_cache, log
from aiotune.records.leaderboard import Leaderboard
from aiotune.records.record import RETRACTED, TRIAL, WINNER, Record, TaskKey


@pytest.fixture(autouse=True)
def files_read(monkeypatch):
    monkeypatch.setattr(leaderboard_cache, "UNCACHED_BYTES", 0)
    Path("r").mkdir()
    names, read = [], log.read_files

    def noting(paths, warn):
        names.extend(path.name for path in paths)
        return read(paths, warn)

    monkeypatch.setattr(log, "read_files", noting)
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


def test_no_change_goes_unseen():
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


def test_a_cache_that_is_damaged_or_cannot_be_written_does_no_harm(temporary_folder):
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


@pytest.mark.parametrize("seed", range(5))
def test_standings_carry_on_from_their_json_as_if_never_stored(seed):
    rng, whole, stored = random.Random(seed), Leaderboard(), Leaderboard()
    for _ in range(300):
        subject = TaskKey(rng.choice("fg"), {}, rng.choice("de"), {"source": rng.choice("12")})
        config, kind = {"x": rng.randrange(3)}, rng.choice([TRIAL] * 3 + [WINNER, RETRACTED])
        trial = at.Trial(config, Status.OK, rng.random())
        if kind == RETRACTED or rng.random() < 0.2:
            trial = at.Trial(config, Status.WRONG_ANSWER)
        race = RaceStats((0.0, 1.0), [], None, None, None, "", {"x": rng.randrange(3)})
        record = Record(subject, trial, kind, time=1, verdict=race if kind == WINNER else None)
        stored = Leaderboard.from_json(stored.to_json())
        whole.add(record)
        stored.add(record)
        assert [*stored.leaders("d")] == [*whole.leaders("d")]
