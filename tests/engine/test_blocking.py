"""`tune_sync`, with and without a running event loop."""

import signal
import subprocess
import sys

import psutil
import pytest

import aiotune as at

PROGRAM = """
import asyncio, sys, time
import aiotune as at

def cost(x):
    time.sleep(600 * x)
    return 1.0

def tune():
    report = lambda event: isinstance(event, at.TrialFinished) and print("trial", flush=True)
    task = at.Objective(cost, {"x": [0, 1]})
    at.tune_sync(task, strategy="grid", records="r", run_timeout=900, on_event=report)

async def main():
    tune()

try:
    asyncio.run(main()) if sys.argv[1] == "in a loop" else tune()
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()
"""


async def test_it_works_inside_a_running_loop_and_raises_what_tune_does():
    task = at.Objective(lambda x: x, {"x": [2, 1]}, name="f")
    assert at.tune_sync(task, strategy="grid", confirm=False)["f"].config == {"x": 1}
    with pytest.raises(at.InputError, match="trials"):
        at.tune_sync(task, trials=-1)


@pytest.mark.skipif(sys.platform == "win32", reason="It sends SIGINT.")
@pytest.mark.parametrize("where", ["in a loop", "outside"])
def test_ctrl_c_is_raised_once_the_workers_have_ended(where):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PROGRAM, where], text=True, **pipes) as host:
        try:
            assert host.stdout.readline() == "trial\n"
            assert psutil.Process(host.pid).children()
            host.send_signal(signal.SIGINT)
            assert host.stdout.readline() == "interrupted\n"
            assert not psutil.Process(host.pid).children()
            assert host.communicate("", timeout=60) == ("", "")
        finally:
            host.kill()
    assert at.Best.load("r").get("cost") == {"x": 0}
