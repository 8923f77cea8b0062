"""The commands and their flags."""

import argparse
from typing import NoReturn

from aiotune import __version__

DEFAULT_RECORDS = "tuning"

_FILE = "a Python file with a `tasks` variable, or an ONNX or .pt2 model"
_ON_THE_DEVICE = "Run aiotune on the device itself, and copy its records back to compile."
_REFUSED = {
    "--rpc-tracker": _ON_THE_DEVICE,
    "--rpc-key": _ON_THE_DEVICE,
    "--target-host": "Name the CPU in --target; a GPU's host is this machine.",
    "--model-format": "Convert the model to ONNX, or save a torch.export program as .pt2.",
    "--include-simple-tasks": "Every kernel is tuned; choose among them with --tasks.",
    "--log-estimated-latency": "Progress always shows the estimated latency.",
    "--num-cores": "Use --threads.",
}


def make_parser() -> argparse.ArgumentParser:
    # Abbreviations are off, since a new flag would break a script that relied on one.
    parser = argparse.ArgumentParser(
        prog="aiotune",
        description="Find the fastest config of a C or Python kernel, or of a whole model.",
        epilog="Exit status: 0 done, 1 no working candidate, 2 bad input, 130 interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"aiotune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        one.add_argument("--json", action="store_true", help="print one JSON document")
        return one

    _tune_flags(command("tune", "Tune the tasks in a file."))
    tasks = command("tasks", "List the tasks of a model or a file.")
    tasks.add_argument("file", metavar="FILE", help=_FILE)
    _model_flags(tasks)
    _compile_flags(command("compile", "Make a library from a model and its records."))
    _run_flags(command("run", "Run and time a compiled model."))
    _replay_flags(command("replay", "Try strategies on a recorded space, with nothing run."))
    best = command("best", "Show the winners in a records folder.")
    best.add_argument(
        "records", metavar="DIR", nargs="?", default=DEFAULT_RECORDS, help="default: %(default)s"
    )
    command("doctor", "Check this machine, and say how to fix what it lacks.")
    return parser


def _model_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("models").add_argument
    add("--input-shapes", metavar="SHAPES", help='as in "input:[1,3,224,224] mask:[1,128]"')
    add("--target", help="this CPU (default), another such as skylake, or cuda")
    add("--threads", type=int, metavar="N", help="default: one per core")
    add("--layout", "--desired-layout", type=str.upper, help="of convolutions: NCHW or NHWC")
    add("--model-timeout", type=float, metavar="S", help="for TVM to read it (default: 600)")


def _compile_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="MODEL", help="an ONNX or .pt2 file")
    add("--records", "--tuning-records", metavar="DIR", help=f"default: {DEFAULT_RECORDS}")
    add("-o", "--output", metavar="FILE", help="default: the model's name, with .so")
    add("--inputs", metavar="NPZ", help="check on these arrays (default: random ones)")
    add("--cross-compiler", metavar="CC", help="links for a target of another architecture")
    _model_flags(command)


def _run_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="LIBRARY", help="from `aiotune compile`")
    add("--inputs", metavar="NPZ", help="arrays by input name (default: random ones)")
    add("--outputs", metavar="NPZ", help="write the outputs here, by name")
    add("--threads", type=int, metavar="N", help="default: what it was compiled for")
    add("--repeat", type=int, metavar="N", help="timed calls (default: a second's worth)")


def _replay_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", help="a CSV file (knobs, status, time_ms), or records")
    add("--task", metavar="NAME", help="which task of the records")
    add("--strategy", default="xgb", metavar="NAMES", help="one, several with commas, or all")
    add("--trials", type=int, metavar="N", help="default: 200")
    add("--seconds", type=float, metavar="S", help="on the virtual clock")
    add("--seed", type=int, default=0, metavar="N", help="the first seed (default: 0)")
    add("--seeds", type=int, default=1, metavar="N", help="how many seeds to average")
    add("--workers", type=int, metavar="N", help="candidates under way at once (default: 1)")
    add("--warm-start", metavar="DIR", help="be guided by these records")
    add("--records", metavar="DIR", help="write the replay's trials here")


def _tvmc_flags(tune: argparse.ArgumentParser) -> None:
    add = tune.add_argument_group("from tvmc, besides the second names above").add_argument
    add(
        "--tuner",
        dest="strategy",
        type=_tuner,
        metavar="NAME",
        help="xgb, ga, random or gridsearch",
    )
    add("--enable-autoscheduler", action="store_true", help="always so: spaces are generated")
    for flag, instead in _REFUSED.items():

        def refuse(_: str, instead: str = instead) -> NoReturn:
            raise argparse.ArgumentTypeError(f"aiotune has no such option. {instead}")

        add(flag, nargs="?", const="", type=refuse, help=argparse.SUPPRESS)


def _tuner(name: str) -> str:
    return "xgb" if name.startswith("xgb") else name.removesuffix("search")


def _tune_flags(tune: argparse.ArgumentParser) -> None:
    tune.add_argument("file", metavar="FILE", help=_FILE)
    tune.add_argument("--tasks", default="all", metavar="WHICH", help="all, list, 0,2 or 3-5")
    where = tune.add_mutually_exclusive_group().add_argument
    where(
        "--records",
        "--tuning-records",
        "--output",
        "-o",
        action="append",
        metavar="DIR",
        help=f"keep trials here, and resume from them (default: {DEFAULT_RECORDS})",
    )
    where("--no-records", action="store_true", help="neither read nor write records")

    add = tune.add_argument_group("budget (whichever ends first)").add_argument
    add("--trials", type=int, metavar="N", help="configs over all tasks, recorded ones included")
    add("--seconds", type=float, metavar="S", help="wall time")
    add("--early-stopping", type=int, metavar="N", help="stop after N trials with no new best")

    add = tune.add_argument_group("search").add_argument
    add("--strategy", metavar="NAME", help="xgb (default), ga, sa, descent, random or grid")
    warm = tune.add_mutually_exclusive_group().add_argument
    warm("--warm-start", metavar="DIR", help="be guided by these records too")
    warm("--no-warm-start", dest="warm_start", action="store_const", const=False, help="by none")
    add("--scheduler", metavar="NAME", help="shares the budget: gain (default) or round-robin")
    add("--seed", type=int, metavar="N", help="seeds the strategy")

    add = tune.add_argument_group("measuring").add_argument
    add(
        "--workers",
        "--parallel",
        type=int,
        metavar="N",
        help="builds at once (default: one per core)",
    )
    add("--build-timeout", type=float, metavar="S", help="per candidate (default: 60)")
    add("--run-timeout", "--timeout", type=float, metavar="S", help="per candidate (default: 30)")
    add("--memory-limit", metavar="SIZE", help="per worker, as in 4GB (default: a share of all)")
    add("--no-confirm", dest="confirm", action="store_false", help="do not race the finalists")
    add("--number", type=int, metavar="N", help="calls per sample (default: adaptive)")
    add("--repeat", type=int, metavar="N", help="samples per candidate (default: adaptive)")
    add("--min-repeat-ms", type=float, metavar="MS", help="the least time a sample takes")
    add("--cooldown-ms", type=float, metavar="MS", help="a pause before each sample")
    add("--flush-cache", action="store_true", help="evict the CPU's caches before each call")
    _model_flags(tune)
    _tvmc_flags(tune)
