"""`aiotune serve`."""

import gc
import json
import os
import socket
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from aiotune.web import create_app  # isort: skip (first, as it names a missing extra)

import uvicorn

from aiotune.cli.loop import run_async
from aiotune.cli.model_flags import refuse_model_flags
from aiotune.cli.output import show_warnings, stdout_to_stderr
from aiotune.cli.python_file import load_variable
from aiotune.cli.task_source import read_tasks
from aiotune.core.errors import InputError
from aiotune.engine.engine import Engine
from aiotune.engine.options import as_tasks
from aiotune.records.log import create_folder
from aiotune.ui import text
from aiotune.web.auth import TOKEN_VARIABLE, is_loopback

_ENGINE_FLAGS = ("workers", "cores", "nice", "memory_limit", "max_runs", "max_queued")
_APP_FLAGS = ("token", "max_trials", "max_seconds", "build_timeout", "run_timeout")
_STALLED_SECONDS = 2
"""How long a client that has stopped reading may hold up the exit."""


def run(flags: Namespace) -> int:
    def given(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}

    show_warnings()
    family, address = _resolve(flags.host, flags.port)
    has_token = bool(flags.token or os.environ.get(TOKEN_VARIABLE))
    if not is_loopback(address[0]) and not has_token:
        raise InputError(
            f"On {flags.host!r} others could reach the service, so it needs a token. Set "
            f"{TOKEN_VARIABLE} to a long random one."
        )
    engine = Engine(flags.records, **given(_ENGINE_FLAGS))
    tasks = _offers(flags)
    app = create_app(engine, tasks, hosts=flags.allow_host, **given(_APP_FLAGS))
    create_folder(Path(flags.records).expanduser())
    config = uvicorn.Config(
        app, log_level="warning", lifespan="on", timeout_graceful_shutdown=_STALLED_SECONDS
    )
    with _listen(family, address) as listener:
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        print(f"Serving {text.count(len(tasks), 'task')} at {url}", file=sys.stderr, flush=True)
        if flags.json:
            print(json.dumps({"url": url}), flush=True)
        gc.freeze()  # A full collection would walk all that was imported, and stall the loop.
        server = uvicorn.Server(config)
        run_async(server.serve([listener]))
    return 0 if server.started else 1


def _offers(flags: Namespace) -> list[Any]:
    """Here a Python file's `tasks` may hold factories too."""
    if Path(flags.file).suffix.lower() != ".py":
        return read_tasks(flags)
    refuse_model_flags(flags, flags.file)
    with stdout_to_stderr():
        found = load_variable(flags.file)
    several = isinstance(found, Iterable) and not isinstance(found, str | dict)
    return (list(found) if several else [found]) or as_tasks([])


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    if not 0 <= port < 2**16:
        raise InputError(f"--port goes from 0 to 65535, so it cannot be {port}.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot find the address of --host {host!r}: {error}.") from None
    family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    return family, address


def _listen(family: socket.AddressFamily, address: Any) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0].rstrip(".")
        raise InputError(
            f"Cannot listen on port {address[1]} of {address[0]}: {reason}. Try another --port."
        ) from None
    # asyncio would leave Nagle's algorithm on for a socket that it did not make: 40 ms a request.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
