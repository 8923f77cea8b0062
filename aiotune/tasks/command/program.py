"""Runs one program to its end, and keeps what it printed."""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from aiotune.core import machine
from aiotune.core.excerpt import shorten
from aiotune.core.trial import Failure, Status
from aiotune.process.exit_status import describe_exit

MAX_OUTPUT = 32 << 20
_CHUNK_BYTES = 1 << 16
_MAX_SHOWN = 1500
_MAX_ECHOED, _ECHO_SECONDS = 4096, 0.2
_LACKS_A_FILE = re.compile(r"No such file|No module named|no makefile found")
_NOT_FOUND = 127  # The status of `env`, when it cannot find a script's interpreter.
_MAX_FIRST_LINE = 256
_MARKED_SCRIPTS = tuple("\ufeff#!".encode(codec) for codec in ("utf-8", "utf-16-le", "utf-16-be"))
_WINDOWS_FAULTS = 0x80000000  # From here up, exit codes are faults, such as an access violation.
_OWN_GROUP = 0 if sys.platform == "linux" else None
"""On Linux a program has its own process group, so that a script's `kill 0` spares the worker.
Elsewhere it cannot, as the processes that it leaves are found by the worker's group."""


@dataclass(frozen=True)
class ProcessResult:
    words: Sequence[str]
    code: int
    seconds: float
    stdout: bytes
    stderr: bytes
    truncated: bool
    """Whether `stdout` is only the end of what it printed."""
    in_own_folder: bool = True
    script_fault: str | None = None
    """Why the first line of the program, if it is a script, kept it from starting."""

    @property
    def crashed(self) -> bool:
        return not 0 <= self.code < _WINDOWS_FAULTS

    def exit_failure(self, status: Status) -> Failure:
        exited = f"{os.path.basename(self.words[0])} exited with status {self.code}"
        return self.failure(status, describe_exit(self.code) if self.crashed else exited)

    def failure(self, status: Status, cause: str, detail: str | None = None) -> Failure:
        """Without a `detail`, the first and last lines that the program printed are shown."""
        if detail is None:
            printed = (self.stderr.strip() or self.stdout.strip()).decode(errors="replace")
            detail = shorten(printed.replace("\r\n", "\n"), _MAX_SHOWN, lines=12)
        command = shorten(machine.shell_line(self.words), _MAX_SHOWN)
        lines = [cause, detail, f"The command was: {command}"]
        if self.script_fault:
            lines.append(f"{self.words[0]} cannot start: {self.script_fault}")
        elif self.in_own_folder and _LACKS_A_FILE.search(cause + detail):
            lines.append("It runs in a folder of its own, so list what it needs in files=.")
        return Failure(status, "\n".join(filter(None, lines)))


def locate(program: str, folder: str, path: str | None = None) -> str | None:
    """The path of a program in `folder`, or else on PATH."""
    inside = os.path.join(folder, program)
    if os.path.dirname(program):
        suffixes = ("", ".exe") if sys.platform == "win32" else ("",)
        return next(filter(os.path.isfile, (inside + suffix for suffix in suffixes)), None)
    if sys.platform != "win32":
        return shutil.which(program, path=folder) or shutil.which(program, path=path)
    # `which` would look in the working folder first, where an old build of the user's may lie.
    endings = tuple(os.environ.get("PATHEXT", ".EXE").lower().split(os.pathsep))
    names = [program] if program.lower().endswith(endings) else [program + end for end in endings]
    places = folder, *filter(None, os.get_exec_path(None if path is None else {"PATH": path}))
    files = (os.path.abspath(os.path.join(place, name)) for place in places for name in names)
    return next(filter(os.path.isfile, files), None)


def run(
    words: Sequence[str],
    variables: Mapping[str, str | None],
    folder: str,
    unstartable: Status,
    wait: Callable[[subprocess.Popen[bytes]], int] = subprocess.Popen.wait,
) -> ProcessResult:
    """A variable that is None is unset. A program that cannot start fails as `unstartable`."""
    merged = {**os.environ, "PWD": folder, **variables}
    environment = {name: value for name, value in merged.items() if value is not None}
    if not words:
        raise Failure(unstartable, "the command is empty, as all its knobs are None")
    if (program := locate(words[0], folder, environment.get("PATH"))) is None:
        raise Failure(unstartable, f"cannot run {words[0]}: there is no such program")
    with _Capture() as out, _Capture() as err:
        try:
            start = time.perf_counter()
            process = subprocess.Popen(
                [program, *words[1:]],
                stdin=subprocess.DEVNULL,
                stdout=out.write_end,
                stderr=err.write_end,
                cwd=folder,
                env=environment,
                process_group=_OWN_GROUP,
            )
        except (OSError, ValueError) as error:
            reason = _script_fault(program) or getattr(error, "strerror", str(error))
            raise Failure(unstartable, f"cannot run {words[0]}: {reason}") from None
        code = wait(process)
        seconds = time.perf_counter() - start
    fault = _script_fault(program) if code == _NOT_FOUND else None
    printed = out.content, err.content, out.truncated
    return ProcessResult(words, code, seconds, *printed, script_fault=fault)


def _script_fault(program: str) -> str | None:
    """What an editor on Windows has done to a script's `#!` line, which the system cannot read."""
    with contextlib.suppress(OSError), open(program, "rb") as file:
        line = file.readline(_MAX_FIRST_LINE)
        if line.startswith(_MARKED_SCRIPTS):
            return "a byte order mark precedes its #! line. Save it as UTF-8 without one."
        if line.startswith(b"#!") and line.endswith(b"\r\n"):
            return "its #! line ends in a carriage return. Save it with LF line ends."
    return None


class _Capture:
    """A pipe, read by a thread. A daemon may hold it open for ever, so a marker ends it."""

    def __init__(self) -> None:
        self._read_end, self.write_end = os.pipe()
        self._marker = secrets.token_bytes(16)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._ended = threading.Event()
        self._echoer = threading.Thread(target=self._echo_the_end, daemon=True)
        self._unechoed: deque[bytes] = deque(maxlen=16)
        self.content, self.truncated = b"", False

    def __enter__(self) -> "_Capture":
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        if sys.platform != "win32":  # The program shared this setting, and Node.js changes it.
            os.set_blocking(self.write_end, True)
        os.write(self.write_end, self._marker)
        self._reader.join()
        self._ended.set()
        if self._echoer.is_alive():
            self._echoer.join()
        os.close(self.write_end)
        os.close(self._read_end)

    def _read(self) -> None:
        """Keeps the last `MAX_OUTPUT` bytes. The marker may straddle two chunks."""
        chunks: deque[bytes] = deque()
        kept, tail = 0, b""
        while True:
            chunks.append(chunk := os.read(self._read_end, _CHUNK_BYTES))
            if self._marker in (tail := tail[-len(self._marker) :] + chunk):
                break
            if kept < _MAX_ECHOED:  # For the message of a timeout, which kills this process too.
                os.write(2, chunk)
            else:
                self._unechoed.append(chunk)
                if self._echoer.ident is None:
                    self._echoer.start()
            kept += len(chunk)
            while kept > MAX_OUTPUT + _CHUNK_BYTES:
                kept, self.truncated = kept - len(chunks.popleft()), True
        self.content = b"".join(chunks).partition(self._marker)[0]

    def _echo_the_end(self) -> None:
        """Echo the latest output now and then. Echoing all of it would slow the program."""
        while not self._ended.wait(_ECHO_SECONDS):
            latest = [self._unechoed.popleft() for _ in range(len(self._unechoed))]
            os.write(2, b"".join(latest)[-_MAX_ECHOED:])
