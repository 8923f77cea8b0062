"""A worker's main loop: keep the objects that the host sends, and call their methods.

An object may have `held_bytes`, the memory that it holds, and `discard`, which frees that at once.
With `grace_seconds`, it gets time to clean up before it is killed (`termination.py`).

Each message is a frame: a length, then that many bytes. A request is a pickle. The first for an
object has a context (the host's working folder, `sys.path` and the key of any shared parts), and
the object follows in a second frame. A reply is JSON: unpickling would import a worker's libraries,
and crashes, into the host.
"""

import contextlib
import io
import json
import os
import pickle
import struct
import sys
import time
from collections.abc import Mapping
from typing import Any, BinaryIO, NoReturn

from aiotune.core.excerpt import shorten
from aiotune.process import float_mode, termination, trees

FRAME_HEADER = struct.Struct("<Q")
_MAX_ERROR_CHARACTERS = 4000

is_worker = False
"""Whether this process is a worker."""


def main() -> NoReturn:
    global is_worker
    is_worker = True
    try:
        _serve()
    finally:
        termination.finish()
    os._exit(0)


def _serve() -> None:
    requests, replies = _take_standard_streams()
    tree = trees.tree_class()
    tree.init_worker()
    standard_library = [entry for entry in sys.path if "-packages" not in entry]
    objects: dict[int, Any] = {}
    folders: dict[int, str] = {}
    pid, ready_at = os.getpid(), time.time()
    while (frame := _read_frame(requests)) is not None:
        key, context, dropped, method, arguments = pickle.loads(frame)
        for old in dropped:
            getattr(objects.pop(old, None), "discard", lambda: None)()
            folders.pop(old, None)
        reply: dict[str, Any]
        try:
            if context is not None:
                pickled = _read_frame(requests) or b""
                folders[key], path, shared = context
                # The standard library first, so that a user's `random.py` cannot replace it.
                sys.path[:] = dict.fromkeys([*standard_library, *path, *sys.path])
                os.chdir(folders[key])
                objects[key] = unpickle(pickled, objects.get(shared, {}))
                del pickled
                float_mode.reset()
            with contextlib.suppress(OSError):
                os.chdir(folders[key])  # Another task, or a candidate, may have moved us.
            termination.ask_for_grace(getattr(objects[key], "grace_seconds", 0))
            reply = {"value": getattr(objects[key], method)(*arguments)}
        except Exception as error:
            reply = {
                "error": shorten(str(error), _MAX_ERROR_CHARACTERS),
                "types": [kind.__name__ for kind in type(error).__mro__],
                "loaded": key in objects,
            }
        float_mode.reset()  # A candidate, or a library that it loaded, may have changed it.
        if os.getpid() != pid:
            break  # User code forked, and its copy came back here.
        termination.exit_if_requested()
        reply["ready_at"], reply["memory"] = ready_at, tree.peak_memory()
        reply["held"] = getattr(objects.get(key), "held_bytes", 0)
        reply["grace"] = termination.grace()
        reply["descendants"] = list(tree.descendants() - _multiprocessing_helpers())
        replies.write(pack_frame(json.dumps(reply).encode()))
        replies.flush()


def unpickle(pickled: bytes, parts: Mapping[Any, Any]) -> Any:
    """Load a pickle whose persistent ids are keys of `parts`."""
    return _Unpickler(pickled, parts).load() if parts else pickle.loads(pickled)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, parts: Mapping[Any, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def persistent_load(self, name: Any) -> Any:
        return self._parts[name]


def pack_frame(body: bytes) -> bytes:
    return FRAME_HEADER.pack(len(body)) + body


def _read_frame(stream: BinaryIO) -> bytes | None:
    """The next frame's body, or None at the end of the stream."""
    header = stream.read(FRAME_HEADER.size)
    if len(header) < FRAME_HEADER.size:
        return None
    (size,) = FRAME_HEADER.unpack(header)
    body = stream.read(size)
    return body if len(body) == size else None


def _take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Move the protocol off descriptors 0 and 1, where user code may read and print."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    devnull = os.open(os.devnull, os.O_RDONLY)
    os.dup2(devnull, 0)
    os.close(devnull)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests, replies


def _multiprocessing_helpers() -> set[int | None]:
    """The ids of the idle processes that multiprocessing keeps for good once it has been used."""
    tracker = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", 0)
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", 0)
    return {getattr(tracker, "_pid", None), getattr(server, "_forkserver_pid", None)}
