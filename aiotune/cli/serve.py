"""`aiotune serve`: runs the HTTP service and its dashboard under uvicorn."""

import gc
import json
import os
import socket
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import aiotune as at
from aiotune.cli.console import FAILED, run_async, show_warnings, stdout_to_stderr
from aiotune.cli.flags import add_model_flags, add_records, add_task_file, refuse_model_flags
from aiotune.core.errors import InputError
from aiotune.ui import text

_ENGINE_FLAGS = ("workers", "cores", "nice", "memory_limit", "max_runs", "max_queued")
_APP_FLAGS = ("token", "max_trials", "max_seconds", "build_timeout", "run_timeout")
_STALLED_SECONDS = 2  # How long a client that has stopped reading may hold up the exit.


def add_flags(command: ArgumentParser) -> None:
    add_task_file(command)
    add_records(command, "--records")
    add = command.add_argument
    add("--port", type=int, default=8000, metavar="N", help="default: 8000; 0 picks a free one")
    add("--host", default="127.0.0.1", help="default: %(default)s; beyond loopback, set a token")
    add("--token", help="the secret that clients send (AIOTUNE_TOKEN keeps it out of `ps`)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="accept this Host header")

    add = command.add_argument_group("limits on clients").add_argument
    add("--max-trials", type=int, metavar="N", help="most trials in one run (default: 100000)")
    add("--max-seconds", type=float, metavar="S", help="longest time for one run (default: 3600)")
    add("--max-runs", type=int, metavar="N", help="most runs under way at once (default: 16)")
    add("--max-queued", type=int, metavar="N", help="most runs waiting to start (default: 256)")

    add = command.add_argument_group("workers").add_argument
    add("--workers", type=int, metavar="N", help="parallel builds (default: one per core)")
    add("--cores", type=int, metavar="N", help="CPU cores that workers may use (default: all)")
    add("--nice", type=int, metavar="N", help="workers' niceness, 0 to 19 (default: 10)")
    add("--build-timeout", type=float, metavar="S", help="limit for one build (default: 60)")
    add("--run-timeout", type=float, metavar="S", help="limit for a config's calls (default: 30)")
    add("--memory-limit", metavar="SIZE", help="per worker, as in 4GB (default: a share of RAM)")
    add_model_flags(command)


def run(flags: Namespace) -> int:
    from aiotune.web import create_app  # isort: skip (first, as it names a missing extra)

    import uvicorn

    from aiotune.records.log import create_folder
    from aiotune.web.auth import TOKEN_VARIABLE, is_loopback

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
    engine = at.Engine(flags.records, **given(_ENGINE_FLAGS))
    tasks = _load_tasks(flags)
    app = create_app(engine, tasks, hosts=flags.allow_host, **given(_APP_FLAGS))
    run_async(_try_engine())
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
    return 0 if server.started else FAILED


async def _try_engine() -> None:
    """If the app's engine could not open, uvicorn would say so only in a traceback."""
    async with at.Engine():
        pass


def _load_tasks(flags: Namespace) -> list[Any]:
    """Load FILE. For a service, a Python file's `tasks` may also hold task factories."""
    from aiotune.cli.inputs import load_tasks, load_variable
    from aiotune.engine.options import as_tasks

    if Path(flags.file).suffix.lower() != ".py":
        return load_tasks(flags).tasks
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
    family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)  # IPv4 first.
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
