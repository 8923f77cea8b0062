"""`aiotune init`: writes a starter, which is an example task file and its source."""

import contextlib
import json
import os
import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from aiotune.cli.console import print_result
from aiotune.core.errors import InputError


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("folder", metavar="DIR", nargs="?", default=".", help="where to write (default: here)")
    kind = "the kind of task (default: c, or command if there is no C compiler)"
    add("--kind", choices=("c", "opencl", "cuda", "command"), type=str.lower, help=kind)


def run(flags: Namespace) -> int:
    from aiotune.core.atomic import provisional_folder
    from aiotune.core.machine import shell_line

    folder = Path(flags.folder).expanduser()
    kind, remark = (flags.kind, "") if flags.kind else _default_kind()
    files = {folder / name: text for name, text in _starter_files(kind).items()}
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise InputError(
            f"Nothing was written, as that would overwrite {' and '.join(taken)}. Name a new "
            "folder: aiotune init DIR"
        )
    try:
        # A part of the starter would block the next attempt.
        with provisional_folder(folder), contextlib.ExitStack() as undo:
            folder.mkdir(parents=True, exist_ok=True)
            for path, text in files.items():
                with path.open("x", encoding="utf-8") as file:
                    undo.callback(path.unlink)
                    file.write(text)
            undo.pop_all()
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}.") from None
    move = "" if folder.samefile(".") else f"{shell_line(['cd', str(folder)])} && "
    wrote = f"Wrote {' and '.join(map(str, files))}.{remark}"
    lines = [[(wrote, "")], [("Next: ", ""), (f"{move}aiotune tune", "bold")]]
    print_result(flags, {"kind": kind, "files": [*map(str, files)]}, lines)
    return 0


def _default_kind() -> tuple[str, str]:
    from aiotune.tasks.c import toolchain

    try:
        toolchain.find(None, cplusplus=False)
    except InputError:
        return "command", " No C compiler was found, so they tune a command."
    return "c", ""


def _starter_files(kind: str) -> dict[str, str]:
    from importlib import resources

    folder = resources.files("aiotune.tasks.files") / "starters" / kind
    files = sorted((file for file in folder.iterdir() if file.is_file()), key=str)
    python = _python_command()
    return {file.name: file.read_text("utf-8").replace('"python3"', python) for file in files}


def _python_command() -> str:
    """The command that runs Python on this machine, as a TOML string."""
    names = ("python", "python3") if os.name == "nt" else ("python3", "python")
    return json.dumps(next(filter(shutil.which, names), sys.executable), ensure_ascii=False)
