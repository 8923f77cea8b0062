"""The flags of `tvmc tune` that have no twin of ours."""

import argparse
from typing import NoReturn

_REFUSED = {
    "--target-host": "Name the CPU in --target; a GPU's host is this machine.",
    "--model-format": "Convert the model to ONNX, or save a torch.export program as .pt2.",
    "--include-simple-tasks": "Every kernel is tuned; choose among them with --tasks.",
    "--log-estimated-latency": "Progress always shows the estimated latency.",
    "--num-cores": "Use --threads.",
}


def add_tvmc(tune: argparse.ArgumentParser) -> None:
    add = tune.add_argument_group("a model on a board, through TVM's RPC").add_argument
    add("--rpc-tracker", metavar="HOST:PORT", help="where `tvm.exec.rpc_tracker` listens")
    add("--rpc-key", metavar="KEY", help="what the board's `tvm.exec.rpc_server` registered as")
    add("--cross-compiler", metavar="CC", help="links candidates for the board")

    add = tune.add_argument_group("from tvmc, besides the second names above").add_argument
    add(
        "--tuner",
        dest="strategy",
        type=_tuner,
        metavar="NAME",
        help="xgb, ga, random or gridsearch",
    )
    for flag, instead in _REFUSED.items():

        def refuse(_: str, instead: str = instead) -> NoReturn:
            raise argparse.ArgumentTypeError(f"aiotune has no such option. {instead}")

        add(flag, nargs="?", const="", type=refuse, help=argparse.SUPPRESS)


def _tuner(name: str) -> str:
    return "xgb" if name.startswith("xgb") else name.removesuffix("search")
