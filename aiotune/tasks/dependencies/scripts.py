"""Finds what a command's Python script, `-m` module or `-c` text depends on."""

import os
import re
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import Path

from aiotune.core.textfile import decode_names
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.dependencies.modules import FoundModule, parse, statements_of

_PYTHON = re.compile(r"(?i)(python|pypy)[\d.]*w?(\.exe)?")


def script_dependencies(
    words: Sequence[str], variables: Mapping[str, str], home: Path, counted: Collection[Path]
) -> Dependencies | None:
    """None if the command runs no Python. Files that are `counted` already are left out."""
    known = {os.path.realpath(file) for file in counted}
    named = (home / word for word in words if word.endswith(".py"))
    scripts = [script for script in named if os.path.realpath(script) in known]
    python = next((word for word in words if _PYTHON.fullmatch(os.path.basename(word))), None)
    if python is None and not scripts:
        return None
    program = shutil.which(python or _interpreter_of(scripts[0]), path=variables.get("PATH"))
    same = program is not None and Path(program).parent == Path(sys.executable).parent
    given = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    path = [str(script.parent) for script in scripts] or [str(home)]
    path += [str(home / entry) for entry in given if entry]
    found = Dependencies([*path, *(sys.path if same else _site_folders(program))], None, hooks=same)
    for script in scripts:
        found.add_script(statements_of(FoundModule("__main__", str(script))) or ())
    for flag, word in pairwise(takewhile(lambda word: not word.endswith(".py"), words)):
        if flag == "-c":
            found.add_script(parse(word, FoundModule("__main__", None)) or ())
        elif flag == "-m":
            found.add_main(f"{word}.__main__" if found.find(f"{word}.__main__") else word)
    found.resolve([], {})
    found.files = {file for file in found.files if os.path.realpath(file) not in known}
    found.statements = [
        statement
        for statement in found.statements
        if os.path.realpath(statement.module.file or "") not in known
    ]
    return found


def _interpreter_of(script: Path) -> str:
    """The last word of its `#!` line that names a Python."""
    with script.open("rb") as file:
        words = decode_names(file.readline(1024)).removeprefix("#!").split()
    return next((word for word in words if _PYTHON.fullmatch(os.path.basename(word))), "python3")


def _site_folders(program: str | None) -> list[str]:
    """Those of another Python's environment, with the folders of its editable installs."""
    if program is None:
        return []
    prefix = Path(program).parent.parent
    folders = [*sorted(prefix.glob("lib/python*/*-packages")), *prefix.glob("Lib/site-packages")]
    for file in [file for folder in folders for file in sorted(folder.glob("*.pth"))]:
        lines = file.read_text("utf-8", errors="replace").splitlines()
        folders += filter(os.path.isdir, (file.parent / line for line in lines if line))
    return [*map(str, folders)]
