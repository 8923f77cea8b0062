"""A worker's main loop: keep the objects that the host sends, and call their methods."""

import contextlib
import json
import os
import pickle
import sys
import time
from typing import Any, BinaryIO, NoReturn

from aiotune.process import frames, trees

_MAX_MESSAGE = 4000


def main() -> NoReturn:
    requests, replies = _take_standard_streams()
    tree = trees.kind()
    tree.settle_in()
    standard_library = [entry for entry in sys.path if "-packages" not in entry]
    objects: dict[int, Any] = {}
    folders: dict[int, str] = {}
    me, booted = os.getpid(), time.time()
    while (frame := frames.read(requests)) is not None:
        key, setting, dropped, method, arguments = pickle.loads(frame)
        for old in dropped:
            objects.pop(old, None)
            folders.pop(old, None)
        reply: dict[str, Any]
        try:
            if setting is not None:
                pickled = frames.read(requests) or b""
                folders[key], path = setting
                # The standard library first, so that a user's `random.py` cannot replace it.
                sys.path[:] = dict.fromkeys([*standard_library, *path, *sys.path])
                os.chdir(folders[key])
                objects[key] = pickle.loads(pickled)
                del pickled
            with contextlib.suppress(OSError):
                os.chdir(folders[key])  # Another task, or a candidate, may have moved us.
            reply = {"value": getattr(objects[key], method)(*arguments)}
        except Exception as error:
            reply = {
                "error": str(error)[:_MAX_MESSAGE],
                "types": [kind.__name__ for kind in type(error).__mro__],
                "loaded": key in objects,
            }
        if os.getpid() != me:
            break  # User code forked, and its copy came back here.
        reply["booted"], reply["memory"] = booted, tree.peak_memory()
        reply["offspring"] = list(tree.offspring() - _standing_helpers())
        replies.write(frames.pack(json.dumps(reply).encode()))
        replies.flush()
    os._exit(0)


def _take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Move the protocol off descriptors 0 and 1, where user code may read and print."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests, replies


def _standing_helpers() -> set[int | None]:
    """multiprocessing keeps these idle processes for good, once any pool has been used."""
    tracker = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", 0)
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", 0)
    return {getattr(tracker, "_pid", None), getattr(server, "_forkserver_pid", None)}
