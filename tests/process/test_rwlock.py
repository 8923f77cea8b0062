"""The CPU's and the devices' locks, when their holder is stopped, or is another user."""

import asyncio
import contextlib
import os
import signal
import stat
import subprocess
import sys

import anyio
import pytest

import aiotune as at
from aiotune.process import rwlock
from aiotune.process.rwlock import FileRWLock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the holder")

HOLDER = """
import asyncio, pathlib, sys
from aiotune.process.rwlock import FileRWLock
async def main():
    async with FileRWLock(pathlib.Path(), "gpu").hold(print, exclusive={exclusive}):
        print(flush=True)
        await asyncio.sleep(50)
asyncio.run(main())
"""


@contextlib.contextmanager
def stopped_holder(folder, *, exclusive):
    command = [sys.executable, "-c", HOLDER.format(exclusive=exclusive)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            holder.send_signal(signal.SIGSTOP)
            os.waitpid(holder.pid, os.WUNTRACED)
            yield holder
        finally:
            holder.kill()


async def is_kept_out(lock):
    with anyio.move_on_after(0.05):
        async with lock.hold(print, exclusive=True):
            return False
    return True


@pytest.mark.parametrize("exclusive", [True, False])
async def test_a_stopped_holder_is_named_and_the_rest_take_turns(tmp_path, monkeypatch, exclusive):
    first, second, fresh = (FileRWLock(tmp_path, "gpu", "device lock") for _ in range(3))
    notices = []
    with stopped_holder(tmp_path, exclusive=exclusive) as holder, monkeypatch.context() as quick:
        quick.setattr(rwlock, "_NOTIFY_AFTER_SECONDS", 0)
        quick.setattr(rwlock, "_STALLED_SECONDS", 0.1)
        for lock in (first, second):
            async with lock.hold(notices.append, exclusive=True):
                pass
        quick.undo()
        assert len(notices) == 4 and notices[0].holders == {holder.pid}
        assert all(f"process {holder.pid} (" in text and "stopped)" in text for text in notices)
        assert "device lock" in notices[1] and "goes on" in notices[1]
        async with first.hold(notices.append, exclusive=False):
            assert await is_kept_out(second)
    async with first.hold(notices.append, exclusive=True):  # It is back on the usual files.
        assert await is_kept_out(fresh)
    assert len(notices) == 4


async def test_a_holder_that_runs_keeps_its_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(rwlock, "_HEARTBEAT_SECONDS", 0.01)
    async with FileRWLock(tmp_path).hold(print, exclusive=True), asyncio.timeout(30):
        for _ in range(2):
            os.utime(tmp_path / "cpu.lock", (0, 0))
            while not (tmp_path / "cpu.lock").stat().st_mtime:
                await asyncio.sleep(0.01)


async def test_a_named_lock_folder_is_open_to_every_user(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOTUNE_LOCK_DIR", str(tmp_path / "locks"))
    async with FileRWLock(folder := rwlock.lock_folder()).hold(print, exclusive=True):
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o1777, 0o666, 0o666]


async def test_a_lock_that_cannot_be_opened_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOTUNE_LOCK_DIR", str(tmp_path))
    (tmp_path / "cpu.lock").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(at.AiotuneError, match=r"^Cannot use the CPU lock .*AIOTUNE_LOCK_DIR.*$"):
        await at.tune(at.Objective(lambda x: x, {"x": [1]}), strategy="grid")
    assert not (tmp_path / "elsewhere").exists()
