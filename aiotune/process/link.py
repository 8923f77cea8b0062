"""A child process and its three pipes, on any event loop."""

import asyncio
import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, Protocol

from aiotune.process.launch import Launch
from aiotune.process.offload import offload
from aiotune.process.threaded_link import ThreadedLink

# Ctrl-C is for the host, which decides what to keep.
if sys.platform == "win32":
    DETACHED: dict[str, Any] = {
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    }
else:
    DETACHED: dict[str, Any] = {"start_new_session": True}


class Link(Protocol):
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    @property
    def returncode(self) -> int | None: ...

    def write(self, data: bytes) -> None:
        """Raises `ConnectionError` if the child is known to have gone."""

    async def drain(self) -> None: ...

    async def wait(self) -> object: ...

    def terminate(self) -> None:
        """Ask the child to end, and drop what is still to be written."""

    def close(self) -> None:
        """Kill the child if it lives, and free the pipes."""


async def spawn(launch: Launch, base: Mapping[str, str]) -> Link:
    """Never cancel this: asyncio would kill the direct child alone, and hang."""
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, environment = launch.command(), launch.variables(base)
    if not launch.in_hosts_session:
        options |= DETACHED
    elif not _is_uvloop():  # That one refuses the option, so the supervisor sees to it as well.
        options["process_group"] = 0
    if not _may_race():
        # Windows' selector loop cannot spawn, and Jupyter and `uvicorn --reload` choose it. Nor can
        # asyncio's loop under uvloop's policy.
        with contextlib.suppress(RuntimeError):
            process = await asyncio.create_subprocess_exec(*command, env=environment, **options)
            return _LoopLink(process)
    start = subprocess.Popen
    return ThreadedLink(
        await offload(functools.partial(start, command, env=environment, **options))
    )


def _may_race() -> bool:
    """If two uvloops spawn at once, one raises, and then hangs when it is closed."""
    return _is_uvloop() and threading.current_thread() is not threading.main_thread()


def _is_uvloop() -> bool:
    return type(asyncio.get_running_loop()).__module__.startswith("uvloop")


class _LoopLink:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    def write(self, data: bytes) -> None:
        if self._stdin.is_closing():  # uvloop would raise RuntimeError.
            raise BrokenPipeError
        self._stdin.write(data)

    async def drain(self) -> None:
        await self._stdin.drain()

    async def wait(self) -> object:
        return await self._process.wait()

    def terminate(self) -> None:
        self._signal(gently=True)
        if not self._stdin.is_closing():
            self._stdin.transport.abort()

    def close(self) -> None:
        self._signal(gently=False)
        self._process._transport.close()  # type: ignore[attr-defined]

    def _signal(self, *, gently: bool) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    self._process.kill()
                else:
                    # Not `send_signal`: it polls, and may take the status from asyncio's watcher.
                    os.kill(self._process.pid, signal.SIGTERM if gently else signal.SIGKILL)
