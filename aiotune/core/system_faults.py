"""Puts trouble with the system, such as a full disk, into one line that says what to do."""

import contextlib
import errno
import os
import re
import sys

DISK_FULL = re.compile(
    "no space left on device|disk quota exceeded|not enough space on the disk", re.I
)
UNLOADABLE = "failed to map segment"
"""What the loader says of a library in a folder that is mounted noexec."""

_NO_FOLDER = "No usable temporary directory"
_NO_FOLDER_MESSAGE = "No temporary folder can be written to. Free some space, or set TMPDIR."
_FREE_SPACE = "Free some space."
_ADVICE = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f).",
    errno.EMFILE: "Raise the limit on open files (ulimit -n), or use fewer workers.",
    errno.ENFILE: "Close some programs, or use fewer workers.",
    errno.ENOMEM: "Close some programs, or use fewer workers.",
    errno.EAGAIN: "Raise the limit on processes (ulimit -u), or use fewer workers.",
}
_SPARE_DESCRIPTORS = 14  # What uvloop opens for a loop or for a process, with a margin.
_TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "TMP")  # In the order that Python tries them.


def advice(error: BaseException) -> str | None:
    """What to do, if `error` says that the system has run out of something."""
    return _ADVICE.get(error.errno or 0) if isinstance(error, OSError) else None


def describe(error: OSError) -> str:
    """The file, the cause and the advice, as far as there are any."""
    cause = error.strerror or str(error)
    if cause.startswith(_NO_FOLDER):
        return _NO_FOLDER_MESSAGE
    file = f"{error.filename}: " if isinstance(error.filename, str | os.PathLike) else ""
    return f"{file}{cause}. {advice(error) or ''}".strip()


def require_descriptors() -> None:
    """Raise `OSError` unless a few more files can be opened.

    Call this before uvloop makes a loop or a process: if it runs out midway, it leaks or aborts.
    """
    with contextlib.ExitStack() as opened:
        for _ in range(_SPARE_DESCRIPTORS // 2):
            for end in os.pipe():
                opened.callback(os.close, end)


def explain(failure: str) -> str | None:
    """A message, if the system is behind the text of a failure in the temporary folder."""
    if UNLOADABLE in failure:
        return noexec()
    if _NO_FOLDER in failure:
        return _NO_FOLDER_MESSAGE
    if DISK_FULL.search(failure):
        return disk_full()
    number = next((number for number in _ADVICE if os.strerror(number) in failure), None)
    return None if number is None else describe(OSError(number, os.strerror(number)))


def disk_full() -> str:
    import tempfile

    return (
        f"The disk of {tempfile.gettempdir()} is full, so nothing more can be built or run. Free "
        "some space, or set TMPDIR."
    )


def noexec() -> str | None:
    """A message, if nothing in the temporary folder can be loaded or run."""
    import tempfile

    if (
        sys.platform == "linux"
        and os.statvfs(folder := tempfile.gettempdir()).f_flag & os.ST_NOEXEC
    ):
        return (
            f"The temporary folder {folder} is mounted noexec, so nothing that is built can be "
            "loaded or run. Set TMPDIR to a folder that is not."
        )
    return None


def skipped_temporary_folder() -> str | None:
    """A message, if Python has passed over the temporary folder that the user named."""
    import tempfile

    variable = next(filter(os.environ.get, _TEMPORARY_VARIABLES), None)
    if variable is None or os.path.abspath(named := os.environ[variable]) == tempfile.gettempdir():
        return None
    try:
        with tempfile.TemporaryFile(dir=named, buffering=0) as probe:
            probe.write(b"probe")
    except OSError as error:
        return (
            f"The temporary folder {named}, named by {variable}, cannot be used: {error.strerror}. "
            f"{tempfile.gettempdir()} is used in its place."
        )
    return None
