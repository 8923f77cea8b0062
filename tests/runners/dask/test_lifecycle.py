"""Early stopping, set-up and teardown on a real cluster, whose two workers share a machine."""

import sys

import pytest

import aiotune as at
from aiotune.runners.dask import bundle
from tests.helpers import SharedLog, tune_one, write
from tests.measure.test_curves import training
from tests.runners.local import test_around as around

pytest.importorskip("distributed")

from tests.runners.dask.test_dask import cluster, no_leftovers  # noqa: F401


@pytest.fixture
def log(tmp_path):
    return SharedLog(tmp_path / "log")


async def test_trials_are_stopped_and_set_up_one_at_a_time(cluster, log):  # noqa: F811
    task = at.Objective(
        training, {"x": range(5)}, default={"x": 0}, around=around.logging_server(log)
    )
    result = await tune_one(task, runner=cluster.address)
    assert [trial.status for trial in result.trials] == ["ok", *["stopped"] * 4]
    assert len(around.entries(log)) == 5


async def test_cancelling_waits_for_the_teardown(cluster, log):  # noqa: F811
    await around.cancel_in_first_call(log, runner=cluster.address)


async def test_a_teardown_that_fails_stops_every_worker(cluster, log):  # noqa: F811
    task = around.failing_teardown(log, "raises")
    await around.assert_stops_after_two(task, log, "no restart", runner=cluster.address)


async def test_a_worker_without_the_hosts_files_gets_the_set_up_script(cluster, log, monkeypatch):  # noqa: F811
    script = write("up.py", f"import sys; print(sys.argv[1], file=open({log.path!r}, 'a'))")
    commands = {"setup": [sys.executable, "-S", "up.py", "{x}"]}
    task = at.Objective(lambda x: x, {"x": [7]}, around=commands)
    pack = bundle.pack
    monkeypatch.setattr(bundle, "pack", lambda tasks: (pack(tasks), script.unlink())[0])
    assert (await tune_one(task, runner=cluster.address)).cost == 7 and log.lines() == ["7"]
