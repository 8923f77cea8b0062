"""The flags that say how to read, compile and run a model."""

import argparse

from aiotune.cli.flags import DEFAULT_RECORDS


def add_model(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("models").add_argument
    add("--input-shapes", metavar="SHAPES", help='as in "input:[1,3,224,224] mask:[1,128]"')
    add("--target", help="this CPU (default), another such as skylake, or cuda")
    add("--threads", type=int, metavar="N", help="default: one per core")
    add("--no-winograd", action="store_const", const=True, help="it rounds more than the others")
    add("--templates", metavar="FILE", help="a Python file with a list `templates` of your own")
    add(
        "--no-templates",
        "--enable-autoscheduler",
        action="store_const",
        const=True,
        help="give every kernel a space that TVM generates",
    )
    add("--layout", "--desired-layout", type=str.upper, help="in generated spaces: NCHW or NHWC")
    add("--model-timeout", type=float, metavar="S", help="for TVM to read it (default: 600)")


def add_compile(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="MODEL", help="an ONNX or .pt2 file")
    add("--records", "--tuning-records", metavar="DIR", help=f"default: {DEFAULT_RECORDS}")
    add("-o", "--output", metavar="FILE", help="default: the model's name, with .so")
    add("--inputs", metavar="NPZ", help="check on these arrays (default: random ones)")
    add("--no-check", dest="check", action="store_false", help="do not check its outputs")
    add("--cross-compiler", metavar="CC", help="links for a target of another architecture")
    add_model(command)


def add_run(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="LIBRARY", help="from `aiotune compile`")
    add("--inputs", metavar="NPZ", help="arrays by input name (default: random ones)")
    add("--outputs", metavar="NPZ", help="write the outputs here, by name")
    add("--threads", type=int, metavar="N", help="default: what it was compiled for")
    add("--repeat", type=int, metavar="N", help="timed calls (default: a second's worth)")
    add("--profile", action="store_true", help="show the time that each layer takes")
    peer = command.add_mutually_exclusive_group().add_argument
    peer("--compare", metavar="ONNX", help="run this in ONNX Runtime too (default: its source)")
    peer("--no-compare", action="store_true", help="leave ONNX Runtime out")
