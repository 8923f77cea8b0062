"""`atomic_write`: the one way to write a file so that no reader sees a part of it."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

_RETRIES = 20 if os.name == "nt" else 0  # Windows cannot replace a file while it is being read.
_RETRY_SECONDS = 0.01


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to fill, and rename it to `path` if the block succeeds.

    A symbolic link is followed. A device such as /dev/stdout, which no rename may replace, is
    yielded itself.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        yield temporary
        for _ in range(_RETRIES):
            with contextlib.suppress(PermissionError):
                os.replace(temporary, target)
                return
            time.sleep(_RETRY_SECONDS)
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def provisional_folder(folder: Path) -> Iterator[None]:
    """Remove `folder`, and its parents, if the block makes them and then fails to fill them."""
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        yield
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise
