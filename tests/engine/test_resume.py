"""A run takes from the records what it need not measure, and loses nothing that it writes."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import aiotune as at
from aiotune.records import log
from tests.helpers import (
    STRAY_SECONDS,
    WINDOWS,
    SharedLog,
    compiler_script,
    python,
    statuses,
    write,
)


def logged_objective(shared_log, space, scale=1, **options):
    def cost(x):
        shared_log.write(x)
        return x * scale

    return at.Objective(cost, space, **options)


async def test_the_same_call_finishes_the_job_and_then_measures_nothing(tmp_path):
    shared_log = SharedLog(tmp_path / "calls")
    task = logged_objective(shared_log, {"x": range(1000)}, default={"x": 5})
    first = await at.tune(task, trials=12, records="r")
    more = await at.tune(task, trials=30, records="r")
    assert more["cost"].trials[:12] == first["cost"].trials
    assert len(shared_log.lines()) == len(set(shared_log.lines())) == 30
    files = {path: path.read_bytes() for path in Path("r").iterdir()}
    assert (await at.tune(task, trials=30, records="r")) == more
    assert len(shared_log.lines()) == 30
    assert {path: path.read_bytes() for path in Path("r").iterdir()} == files


async def test_widening_measures_only_the_new_and_narrowing_moves_the_winner(tmp_path):
    shared_log = SharedLog(tmp_path / "calls")
    await at.tune(logged_objective(shared_log, {"x": [2, 3]}), records="r")
    wider = await at.tune(logged_objective(shared_log, {"x": [4, 3, 2, 1]}), records="r")
    assert sorted(shared_log.lines()[2:]) == ["1", "4"]
    assert at.Best.load("r").get("cost") == wider["cost"].config == {"x": 1}
    narrower = await at.tune(
        logged_objective(shared_log, at.Space({"x": range(5)}, "x > 2")), records="r"
    )
    assert (len(shared_log.lines()), len(narrower["cost"].trials)) == (4, 2)
    assert at.Best.load("r").get("cost") == narrower["cost"].config == {"x": 3}


async def test_changed_code_is_measured_afresh_and_going_back_costs_nothing(tmp_path, caplog):
    shared_log, space = SharedLog(tmp_path / "calls"), {"x": [1, 2]}
    await at.tune(logged_objective(shared_log, space), records="r")
    await at.tune(logged_objective(shared_log, space, scale=-1), records="r")
    assert "not reused, as they were measured with other code" in caplog.text
    assert at.Best.load("r").get("cost") == {"x": 2}
    await at.tune(logged_objective(shared_log, space), records="r")
    assert at.Best.load("r").get("cost") == {"x": 1}
    assert len(shared_log.lines()) == 4


async def test_a_crash_is_not_run_again_and_a_timeout_only_with_more_time(tmp_path):
    shared_log = SharedLog(tmp_path / "calls")

    def cost(x):
        shared_log.write(x)
        return os.abort() if x == 1 else time.sleep(x) or 1

    task = at.Objective(cost, {"x": [0, 1, 2]})
    first = await at.tune(task, run_timeout=1, records="r")
    assert statuses(first["cost"], "x") == {0: "ok", 1: "crashed", 2: "timeout"}
    calls = len(shared_log.lines())
    assert await at.tune(task, run_timeout=1, records="r") == first
    for _ in range(2):
        patient = await at.tune(task, run_timeout=STRAY_SECONDS, records="r")
        assert statuses(patient["cost"], "x") == {0: "ok", 1: "crashed", 2: "ok"}
    assert shared_log.lines()[calls:] == ["2"]


async def test_a_task_that_never_worked_is_tried_again_once_its_file_exists(tmp_path):
    needed = str(tmp_path / "data")
    tasks = [
        at.Objective(lambda x: os.path.getsize(needed), {"x": [1]}, name="needy"),
        at.Objective(lambda x: x, {"x": [1]}),
    ]
    assert (await at.tune(tasks, records="r"))["needy"].cost is None
    write(needed, "abc")
    assert (await at.tune(tasks, records="r"))["needy"].cost == 3


async def test_a_trial_is_on_disk_before_it_is_announced():
    def check(event):
        if isinstance(event, at.TrialFinished):
            seen.append(event.trial in [record.trial for record in log.read(Path("r"), print)])

    seen = []
    await at.tune(at.Objective(lambda x: x, {"x": range(9)}), records="r", on_event=check)
    assert seen == [True] * 9


async def test_trials_that_could_not_be_written_are_written_once_they_can(caplog):
    def break_and_repair_folder(event):
        if isinstance(event, at.RunStarted):
            shutil.rmtree("r")
            Path("r").touch()
        elif isinstance(event, at.Notice):
            Path("r").unlink()

    await at.tune(
        at.Objective(lambda x: x, {"x": range(9)}), records="r", on_event=break_and_repair_folder
    )
    assert "Cannot write records" in caplog.text
    assert sorted(record.trial.cost for record in log.read(Path("r"), print)) == list(range(9))


def test_a_killed_host_loses_and_repeats_no_announced_trial():
    script = """
        import asyncio, time, aiotune as at
        task = at.Objective(lambda x: time.sleep(0.02) or x, {"x": range(60)})
        show = lambda e: isinstance(e, at.TrialFinished) and print(e.trial.config["x"], flush=True)
        asyncio.run(at.tune(task, trials=60, records="r", on_event=show))
    """
    command = [sys.executable, write("job.py", script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
        before = [int(host.stdout.readline()) for _ in range(10)]
        host.kill()
    after = [int(line) for line in python("job.py").stdout.split()]
    assert after
    assert not set(before) & set(after)
    assert sorted(record.trial.cost for record in log.read(Path("r"), print)) == list(range(60))


async def test_best_follows_a_space_that_has_moved_away_from_all_its_records(tmp_path):
    shared_log = SharedLog(tmp_path / "calls")
    for values in ([1, 2, 3], [6, 5, 4]):
        await at.tune(logged_objective(shared_log, {"x": values}), records="r")
    assert at.Best.load("r").get("cost") == {"x": 4}


async def test_best_drops_a_winner_that_a_new_reference_proves_wrong():
    await at.tune(at.Function(lambda k: k, {"k": [1, 2]}), records="r")
    with pytest.raises(at.TuningError):
        await at.tune(at.Function(lambda k: k, {"k": [1, 2]}, reference=lambda: 3), records="r")
    assert len(at.Best.load("r")) == 0


async def test_a_wider_space_or_a_new_default_is_tried_after_early_stopping(tmp_path):
    shared_log = SharedLog(tmp_path / "calls")
    options = {"records": "r", "early_stopping": 3, "strategy": "grid", "workers": 1}
    assert (await at.tune(logged_objective(shared_log, {"x": range(10, 30)}), **options))[
        "cost"
    ].cost == 10
    assert (await at.tune(logged_objective(shared_log, {"x": range(5, 30)}), **options))[
        "cost"
    ].cost == 5
    again = await at.tune(
        logged_objective(shared_log, {"x": range(5, 30)}, default={"x": 20}), **options
    )
    assert again["cost"].default_cost == 20


async def test_a_task_that_was_given_up_stays_so_and_says_why(tmp_path):
    shared_log = SharedLog(tmp_path / "calls")
    task = at.Function(lambda k: shared_log.write(k) or 0, {"k": range(99)}, reference=lambda: 1)
    with pytest.raises(at.TuningError):
        await at.tune(task, records="r")
    calls = shared_log.lines()
    with pytest.raises(at.TuningError, match="come from the records"):
        await at.tune(task, records="r")
    assert shared_log.lines() == calls


@pytest.mark.skipif(WINDOWS, reason="there is no limit on the size of a file")
def test_a_disk_that_fills_in_the_middle_of_a_line_loses_no_trial():
    script = """
        import asyncio, resource, sys, aiotune as at
        def fill(event):
            if isinstance(event, at.RunStarted) and sys.argv[1:]:
                resource.setrlimit(resource.RLIMIT_FSIZE, (6000, resource.RLIM_INFINITY))
            elif isinstance(event, at.TrialFinished):
                print(event.trial.cost)
        task = at.Objective(lambda x: x, {"x": range(24)})
        asyncio.run(at.tune(task, records="r", on_event=fill))
    """
    full = python(write("job.py", script), "fill")
    assert (len(full.stdout.split()), full.stderr.count("Cannot write records")) == (24, 1)
    assert [path.stat().st_size for path in Path("r").iterdir()] == [6000]
    again = python("job.py")
    assert (again.stdout, again.stderr) == ("", "")
    shutil.copytree("r", "moved")
    assert sorted(record.trial.cost for record in log.read(Path("moved"), print)) == [*range(24)]


@pytest.mark.skipif(WINDOWS, reason="a folder's mode does not bind there")
def test_a_read_only_folder_loses_no_trial():
    script = """
        import asyncio, aiotune as at
        show = lambda e: isinstance(e, at.TrialFinished) and print(e.trial.cost)
        asyncio.run(at.tune(at.Objective(lambda x: x, {"x": range(5)}), records="r", on_event=show))
        print(at.Best.load("r").get("<lambda>"))
    """
    Path("r").mkdir(0o555)
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    command = [*unprivileged, sys.executable, write("job.py", script)]
    first, again = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert "Permission denied" in first.stderr and "resumed from there" in first.stderr
    assert len(first.stdout.splitlines()) == 6
    assert (again.stdout, os.listdir("r")) == ("{'x': 0}\n", [])
    Path("r").chmod(0o755)
    assert python("job.py").stdout == "{'x': 0}\n"
    assert len(next(Path("r").iterdir()).read_text().splitlines()) == 5


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
async def test_a_disk_too_full_to_build_on_blames_no_config(tmp_path, caplog):
    before = (
        "if '-DK=2' in sys.argv and os.path.exists('full'): open('/dev/full', 'wb', 0).write(b'x')"
    )
    compiler = compiler_script(tmp_path / "cc.py", before)
    task = at.CKernel("int f(void) { return K; }", "f", {"K": range(3)}, compiler=compiler)
    options = {"records": "r", "strategy": "grid", "workers": 1, "confirm": False}
    Path("full").touch()
    stopped = await at.tune(task, **options)
    assert (stopped.reason, statuses(stopped["f"], "K")) == ("disk_full", {0: "ok", 1: "ok"})
    assert "is full" in caplog.text
    Path("full").unlink()
    assert statuses((await at.tune(task, **options))["f"], "K")[2] == "ok"


async def test_a_log_cut_at_any_byte_keeps_every_whole_line():
    task = at.Objective(lambda x: len(x), {"x": ["é", "bb", "ccc"]}, noisy=True)
    first = await at.tune(task, records="r")
    (file,) = Path("r").iterdir()
    whole, warnings = file.read_bytes(), []
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        assert len([*log.read(file, warnings.append)]) == whole[: size + 1].count(b"\n")
    assert warnings == []
    for size in (len(whole) // 3, len(whole) - 9):
        shutil.rmtree("r")
        Path("r").mkdir()
        file.write_bytes(whole[:size])
        (again,) = (await at.tune(task, records="r")).values()
        assert again.trials[0] == first["<lambda>"].trials[0]
        assert (len(again.trials), again.config, again.tie) == (3, {"x": "é"}, False)


def test_two_processes_writing_to_one_folder_lose_nothing():
    script = """
        import asyncio, sys, aiotune as at
        task = at.Objective(lambda x: x, {"x": range(300)}, name=sys.argv[1])
        asyncio.run(at.tune(task, strategy="random", records="r"))
    """
    hosts = [subprocess.Popen([sys.executable, write(f"{n}.py", script), n]) for n in "ab"]
    assert [host.wait(100) for host in hosts] == [0, 0]
    records = log.read(Path("r"), pytest.fail)
    found = sorted((record.task_key.name, record.trial.cost) for record in records)
    assert found == [(name, x) for name in "ab" for x in range(300)]
