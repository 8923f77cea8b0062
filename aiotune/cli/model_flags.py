"""Reads the flags that describe a model, those of `tvmc` among them."""

import re
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.cli.output import stdout_to_stderr
from aiotune.cli.python_file import load_variable
from aiotune.core.errors import InputError
from aiotune.tasks.files.reader import is_task_file

if TYPE_CHECKING:
    from aiotune.models.tuning.compiler_client import ModelOptions

MAX_LENGTH = 100_000

_SHAPE = re.compile(r"[\s,;]*([^\s\[(]+?)\s*[:=]\s*[\[(]([^\])]*)[\])][\s,;]*")
_MODEL_ONLY: tuple[str, ...] = ("input_shapes", "target", "threads", "layout", "model_timeout")
_MODEL_ONLY += ("no_winograd", "templates", "no_templates")
_BOARD = {"rpc_tracker": "rpc_tracker", "rpc_key": "rpc_key", "cross_compiler": "compiler"}


def is_model(file: str) -> bool:
    """A file of no known kind is given to the model reader, which can say what is wrong."""
    path = Path(file)
    return path.suffix.lower() != ".py" and path.is_file() and not is_task_file(path)


def model_options(flags: Namespace) -> "ModelOptions":
    options: ModelOptions = {
        "input_shapes": parse_shapes(flags.input_shapes or ""),
        "target": flags.target,
        "threads": flags.threads,
        "layout": flags.layout,
        "winograd": not flags.no_winograd,
        "templates": not flags.no_templates,
    }
    if flags.templates is not None:
        if flags.no_templates:
            raise InputError("Give --templates or --no-templates, not both.")
        with stdout_to_stderr():
            options["templates"] = load_variable(flags.templates, "templates")
    if flags.model_timeout is not None:
        options["timeout"] = flags.model_timeout
    return options


def board_options(flags: Namespace) -> dict[str, Any]:
    """Only `tune` has these flags."""
    return {keyword: getattr(flags, name, None) for name, keyword in _BOARD.items()}


def refuse_model_flags(flags: Namespace, what: str) -> None:
    for name in (*_MODEL_ONLY, *_BOARD):
        if getattr(flags, name, None) is not None:
            raise InputError(f"--{name.replace('_', '-')} is for a model, not for {what}.")


def parse_shapes(text: str) -> dict[str, list[int]]:
    """`input:[1,3,224,224] mask:[1,128]`. A name may hold colons, as TensorFlow's do."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"--input-shapes is longer than {MAX_LENGTH:,} characters.")
    shapes: dict[str, list[int]] = {}
    rest = text.strip().strip("'\"")
    while rest:
        match = _SHAPE.match(rest)
        sides = [side for side in re.split(r"[\s,x]+", match[2]) if side] if match else []
        if match is None or not all(re.fullmatch(r"[0-9]{1,12}", side) for side in sides):
            raise InputError(
                f"Cannot read --input-shapes at {rest[:60]!r}. Write whole numbers, in quotes: "
                '--input-shapes "input:[1,3,224,224] mask:[1,128]"'
            )
        if match[1] in shapes:
            raise InputError(f"--input-shapes gives {match[1]!r} twice.")
        shapes[match[1]] = [int(side) for side in sides]
        rest = rest[match.end() :]
    return shapes
