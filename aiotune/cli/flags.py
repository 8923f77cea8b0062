"""The flags that several commands share."""

import re
from argparse import ArgumentParser, Namespace
from functools import partial

from aiotune.core.errors import InputError

DEFAULT_RECORDS = "tuning"
DEFAULT_FILE = "aiotune.toml"
MAX_SHAPES_LENGTH = 100_000

_SHAPE = re.compile(r"[\s,;]*([^\s\[(]+?)\s*[:=]\s*[\[(]([^\])]*)[\])][\s,;]*")
_MODEL_ONLY = """input_shapes target threads layout model_timeout no_winograd templates no_templates
    samples skip_padding precision max_error standalone rpc_tracker rpc_key cross_compiler"""


def add_task_file(command: ArgumentParser) -> None:
    kinds = "a TOML or T1 task file, a Python file that defines `tasks`, or an ONNX or .pt2 model"
    purpose = f"{kinds} (default: %(default)s)"
    command.add_argument("file", metavar="FILE", nargs="?", default=DEFAULT_FILE, help=purpose)


def add_records(command: ArgumentParser, name: str = "records") -> None:
    """Add the records folder, as an optional positional argument or as the flag `name`."""
    nargs = None if name.startswith("-") else "?"
    purpose = "the records folder (default: %(default)s)"
    command.add_argument(name, metavar="DIR", nargs=nargs, default=DEFAULT_RECORDS, help=purpose)


def add_model_flags(command: ArgumentParser) -> None:
    add = command.add_argument_group("for a model").add_argument
    add("--samples", metavar="DIR", help="real inputs, an .npz file each, to tune for and check on")
    add("--input-shapes", metavar="SHAPES", help='fix open sizes, as in "image:[1,3,224,224]"')
    add("--target", help="compile for another CPU, such as skylake, or cuda (default: this CPU)")
    add("--threads", type=int, metavar="N", help="threads to run it on (default: one per core)")
    switch = partial(add, action="store_true", default=None)
    switch("--skip-padding", help="do not compute masked positions; their outputs are zero")
    add("--precision", choices=("float32", "int8"), help="int8 lets layers be quantised")
    add(
        "--max-error",
        type=float,
        metavar="E",
        help="the relative error that int8 may add (default: 0.05)",
    )
    switch("--standalone", help="refuse a model that needs ONNX Runtime, and write a C header")
    switch("--no-winograd", help="avoid Winograd convolution, which has larger rounding errors")
    add("--templates", metavar="FILE", help="a Python file that defines your own `templates`")
    switch("--no-templates", "--enable-autoscheduler", help="let TVM generate every search space")
    add("--layout", "--desired-layout", type=str.upper, help="NCHW or NHWC, in spaces from TVM")
    add("--model-timeout", type=float, metavar="S", help="limit per compiler stage (default: 600)")


def refuse_model_flags(flags: Namespace, what: str) -> None:
    for name in _MODEL_ONLY.split():
        if getattr(flags, name, None) is not None:
            raise InputError(f"--{name.replace('_', '-')} is for a model, not for {what}.")


def parse_shapes(text: str) -> dict[str, list[int]]:
    """Parse `input:[1,3,224,224] mask:[1,128]`. A name may hold colons, as TensorFlow's do."""
    if len(text) > MAX_SHAPES_LENGTH:
        raise InputError(f"--input-shapes is longer than {MAX_SHAPES_LENGTH:,} characters.")
    shapes: dict[str, list[int]] = {}
    rest = text.strip().strip("'\"")
    while rest:
        match = _SHAPE.match(rest)
        dims = [dim for dim in re.split(r"[\s,x]+", match[2]) if dim] if match else []
        if match is None or not all(re.fullmatch(r"[0-9]{1,12}", dim) for dim in dims):
            raise InputError(
                f"Cannot read --input-shapes at {rest[:60]!r}. Write whole numbers, in quotes: "
                '--input-shapes "input:[1,3,224,224] mask:[1,128]"'
            )
        if match[1] in shapes:
            raise InputError(f"--input-shapes gives {match[1]!r} twice.")
        shapes[match[1]] = [int(dim) for dim in dims]
        rest = rest[match.end() :]
    return shapes
