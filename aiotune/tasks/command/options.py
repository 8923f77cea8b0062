"""Validates the arguments of `Command`, and converts them to the forms that it holds."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from aiotune.core.advice import advice
from aiotune.core.errors import InputError
from aiotune.tasks.c.source import read_file
from aiotune.tasks.command.builder import HERE, Word
from aiotune.tasks.command.input_files import is_code
from aiotune.tasks.command.output_parser import OutputParser


def read_steps(build: Any) -> list[list[Word]]:
    """`build` is None, one command, or a list of commands."""
    if isinstance(build, list | tuple) and all(isinstance(step, list | tuple) for step in build):
        return [read_words(step, "build") for step in build]
    return [] if build is None else [read_words(build, "build")]


def read_words(given: Any, what: str) -> list[Word]:
    if isinstance(given, str):
        raise InputError(
            f"{what} is a list of arguments, since no shell reads it: write {what}={given.split()}."
        )
    if not isinstance(given, list | tuple) or not given:
        raise InputError(f"{what} must be a list of arguments that is not empty, not {given!r}.")
    first, *rest = (_word(word, f"An argument of {what}") for word in given)
    return [f"{{{HERE}}}/{first}" if _must_run_in_place(first) else first, *rest]


def _must_run_in_place(name: Word) -> bool:
    """Whether a copy of a program would not work: a venv's Python, or a link in `node_modules`."""
    path = Path(name)
    if path.anchor or len(path.parts) < 2:
        return False
    in_venv = os.path.isfile(path.parent.parent / "pyvenv.cfg")
    return in_venv or (os.path.islink(path) and "node_modules" in path.parts)


def _word(given: Any, what: str) -> Word:
    if isinstance(given, os.PathLike):
        return Path(given).expanduser().absolute()
    if isinstance(given, bool) or not isinstance(given, str | int | float) or "\0" in str(given):
        kinds = advice("a string, a number or a Path", "text or a number")
        raise InputError(f"{what} must be {kinds}, not {given!r}.")
    return str(given)


def default_name(run: Sequence[Word]) -> str:
    """The name of the script, if there is one, or else of the program."""
    scripts = [word for word in map(str, run[:3]) if is_code(word) and "\n" not in word]
    return PurePath([*scripts, run[0]][0]).stem.strip("{} ") or "command"


def read_variables(env: Any) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        kind = advice("dict", "table")
        raise InputError(f"env must be a {kind} from names to values, not {env!r}.")
    for name in env or {}:
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name):
            raise InputError(f"{name!r} cannot be the name of an environment variable.")
    return {name: str(_word(value, f"env[{name!r}]")) for name, value in (env or {}).items()}


def read_paths(given: Any, what: str) -> list[Word]:
    listed = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(listed, list | tuple):
        raise InputError(f"{what} must be a list of paths, not {given!r}.")
    return [_word(path, f"Each of {what}") for path in listed]


def read_templates(given: Any) -> dict[str, Word]:
    """Maps the name of each file to write to its template: text, or the path of a file."""
    if not isinstance(given, Mapping):
        paths, given = [Path(path).absolute() for path in read_paths(given, "templates")], {}
        for path in paths:
            name = path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path.name
            given[str(name).removesuffix(".in")] = path
    templates = {}
    for name, source in given.items():
        name, source = relative_name(name, "A template's name"), _word(source, "A template")
        # Text that is just a file's name stands for that file, as a kernel's source does.
        templates[name] = Path(source).absolute() if os.path.isfile(source) else source
    return templates


def relative_name(given: Any, what: str) -> str:
    path = PurePath(os.path.normpath(given)) if isinstance(given, str | os.PathLike) else None
    if path is None or path.anchor or not path.parts or path.parts[0] == os.pardir:
        raise InputError(f"{what} must name a file inside the candidate's folder, not {given!r}.")
    return path.as_posix()


def template_text(source: Word) -> str:
    return source if isinstance(source, str) else read_file(source).decode(errors="surrogateescape")


def output_parser(metric: Any) -> OutputParser | None:
    if metric is None:
        return None
    if metric == "json":
        return OutputParser(None)
    try:
        pattern = metric if isinstance(metric, re.Pattern) else re.compile(metric, re.MULTILINE)
    except (re.error, TypeError, RecursionError, OverflowError) as error:
        raise InputError(f"metric, {metric!r}, is no regular expression: {error}.") from None
    if not pattern.groups or not isinstance(pattern.pattern, str):
        raise InputError(
            f"metric, {pattern.pattern!r}, must be text with a group around the number, as in "
            f"{advice('r', '')}'took ([\\d.]+) s'. Or it is 'json'."
        )
    return OutputParser(pattern)
