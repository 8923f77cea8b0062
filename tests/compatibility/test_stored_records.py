"""A release's records open whole, give its winners, and spare every measurement."""

import enum
import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

import aiotune as at
from tests.compatibility import jobs, support
from tests.compatibility.support import aiotune_json, losses, read_json, read_lines, records_in


@pytest.fixture
def records(release, workplace):
    return shutil.copytree(release / "records", "records")


@pytest.mark.parametrize("name", jobs.JOBS)
async def test_a_finished_job_measures_nothing(name, release, facts, as_if_made_here, monkeypatch):
    # Digests follow pickle. The fixtures' Python reduces an enum by value, and 3.11.2 by name.
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", lambda self, _: (type(self), (self.value,)))
    job = jobs.JOBS[name]
    if name not in facts["jobs"]:
        pytest.skip("the job is newer than this release")
    if reason := jobs.lacks(job.needs):
        pytest.skip(reason)
    if job.bytecode and facts["python"] != support.PYTHON:
        pytest.skip(f"its digests cover the bytecode of {facts['python']}")
    lines = await as_if_made_here(read_lines(release / "records" / facts["jobs"][name]), job.local)
    support.write_records("records", lines)

    results = await jobs.run(job, "records")

    added = records_in("records")[len(lines) :]
    assert not added, what_differs(lines, added[0])
    assert losses(read_json(release / "results" / f"{name}.json"), results) == []


def what_differs(lines, added):
    name = added["task"]["name"]
    known = [line["task"] for line in lines if line["task"]["name"] == name]
    return f"{name} has a new {added['kind']}: {losses(known[0], added['task']) if known else ''}"


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="needs x86")
async def test_the_cpu_and_python_are_spelt_as_before(fresh_task):
    # These parts are replaced in the test above, which would hide a change in their spelling.
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    model = " ".join(cpu["model name"].split())
    task = await fresh_task("builtins")
    assert task["device"] == f"{model} ({cpu['cpu family']}/{cpu['model']})"
    assert task["fingerprint"]["toolchain"] == "CPython {}.{}".format(*sys.version_info)


def test_every_line_opens(records):
    lines = records_in(records)
    imported = aiotune_json("import", records, "--records", "imported")
    assert {file["damaged"] for file in imported} == {0}
    assert losses(lines, records_in("imported")) == []


def test_the_same_trials_are_exported(release, records):
    assert losses(read_json(release / "trials.json"), support.exported_trials(records)) == []


@pytest.mark.parametrize("source", ["records", "exported-winners.json"])
def test_best_gives_the_same_winners(source, release, facts, records, caplog):
    shutil.copy(release / "exported-winners.json", ".")
    expected = read_json(release / "winners.json")
    assert support.winners_in(source, facts["device"]) == expected
    best = at.Best.load(source, device=facts["device"])
    for winner in expected.values():
        assert best.get(winner["name"], winner["workload"]) == winner["config"]
    # The only warning is that the GPUs' winners are another device's.
    assert [message for message in caplog.messages if "not tuned on" not in message] == []


def test_the_command_best_gives_the_same_winners(release, records):
    found = support.by_task(aiotune_json("best", records))
    assert losses(read_json(release / "winners.json"), found) == []


async def test_records_can_be_replayed(release, records):
    recorded = read_json(release / "results" / "builtins.json")["objective"]
    task = at.Replay(records, task="objective")
    result = await at.tune(task, strategy="grid")
    assert task.optimum == recorded["cost"] == result[task.name].cost
    assert len(result[task.name].trials) == len(recorded["trials"])
    assert result.reason == "exhausted" and result.seconds >= 0
