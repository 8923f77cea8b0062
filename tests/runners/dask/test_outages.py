"""A scheduler that dies, and the notices of workers that wait for a lock."""

import os
import platform
from types import SimpleNamespace

import pytest

from aiotune.process.lock_holders import LockWait
from tests.helpers import python, write

pytest.importorskip("distributed")

from aiotune.runners.dask.rpc import is_own_wait
from tests.runners.dask.dask_cluster import DaskCluster

PROGRAM = """
import asyncio, os, signal, sys, time
import aiotune as at

def kill_scheduler(event, killed=[]):
    if isinstance(event, at.TrialFinished) and not killed:
        killed.append(os.kill(int(sys.argv[2]), signal.SIGKILL))

task = at.Objective(lambda x: time.sleep(0.05) or x, {"x": range(999)}, name="o")
options = {"strategy": "grid", "on_event": kill_scheduler}
result = asyncio.run(at.tune(task, runner=at.DaskRunner(sys.argv[1], wait=3), **options))
print(result.reason, result["o"].config)
"""


@pytest.mark.skipif(os.name == "nt", reason="there is no SIGKILL")
def test_a_dead_scheduler_is_one_line_and_the_best_so_far_stands(tmp_path):
    with DaskCluster(tmp_path) as cluster:
        cluster.add_worker()
        cluster.wait_for_workers()
        done = python(write("job.py", PROGRAM), cluster.address, cluster.scheduler.pid)
    assert done.stderr.count("\n") == 1, done.stderr
    assert "scheduler" in done.stderr and "has gone" in done.stderr
    assert done.stdout == "no_workers {'x': 0}\n"


def test_only_a_wait_for_the_runs_own_processes_goes_unreported():
    here = platform.node()
    others = [SimpleNamespace(host=here, pid=-1), SimpleNamespace(host="far", pid=-2)]
    assert is_own_wait(LockWait.of("", [-1, os.getpid()]), here, others)
    assert not is_own_wait(LockWait.of("", [-1, -2]), here, others)
    assert not is_own_wait(LockWait.of("", [os.getpid()]), "far", others)
    assert not is_own_wait("Waiting for another reason.", here, others)
