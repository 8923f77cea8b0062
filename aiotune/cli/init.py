"""`aiotune init`."""

import json
import os
import shutil
import sys
from argparse import Namespace
from importlib import resources
from pathlib import Path

from aiotune.cli.output import print_json, print_lines
from aiotune.core.errors import InputError
from aiotune.core.machine import shell_line
from aiotune.tasks.c import toolchain


def run(flags: Namespace) -> int:
    folder = Path(flags.folder).expanduser()
    kind, remark = (flags.kind, "") if flags.kind else _usual_kind()
    files = {folder / name: text for name, text in _starter(kind).items()}
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise InputError(
            f"Nothing was written, as that would overwrite {' and '.join(taken)}. Name a new "
            "folder: aiotune init DIR"
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}.") from None
    if flags.json:
        print_json({"kind": kind, "files": [*map(str, files)]})
        return 0
    move = "" if folder.samefile(".") else f"{shell_line(['cd', str(folder)])} && "
    wrote = f"Wrote {' and '.join(map(str, files))}.{remark}"
    print_lines([[(wrote, "")], [("Next: ", ""), (f"{move}aiotune tune", "bold")]])
    return 0


def _usual_kind() -> tuple[str, str]:
    try:
        toolchain.find(None, cplusplus=False)
    except InputError:
        return "command", " No C compiler was found, so they tune a command."
    return "c", ""


def _starter(kind: str) -> dict[str, str]:
    folder = resources.files("aiotune.tasks.files") / "starters" / kind
    files = sorted((one for one in folder.iterdir() if one.is_file()), key=lambda one: one.name)
    return {one.name: one.read_text("utf-8").replace('"python3"', _python()) for one in files}


def _python() -> str:
    """A name that runs Python here, as TOML spells it."""
    names = ("python", "python3") if os.name == "nt" else ("python3", "python")
    return json.dumps(next(filter(shutil.which, names), sys.executable), ensure_ascii=False)
