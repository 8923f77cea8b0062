"""The argument parser, with the list of commands."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from aiotune import __version__

from aiotune.cli import best, check, compile, completion, doctor, export, import_  # isort: skip
from aiotune.cli import init, replay, report, run, serve, tasks, tune


def make_parser() -> ArgumentParser:
    # Abbreviations are off, since a new flag would break a script that relied on one.
    parser = ArgumentParser(
        prog="aiotune",
        description="Find the fastest config of a kernel, a program or a whole model.",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 130 interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"aiotune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, handler: Callable[[Namespace], int], purpose: str) -> ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(run=handler)
        return command

    init.add_flags(add("init", init.run, "Write an example task that is ready to tune."))
    tune.add_flags(add("tune", tune.run, "Tune the tasks of a file or a model."))
    tasks.add_flags(add("tasks", tasks.run, "List the tasks of a file or a model."))
    compile.add_flags(add("compile", compile.run, "Compile a model with its tuned configs."))
    run.add_flags(add("run", run.run, "Run and time a compiled model."))
    replay.add_flags(add("replay", replay.run, "Compare search strategies on recorded results."))
    best.add_flags(add("best", best.run, "Show the best config of each recorded task."))
    report.add_flags(add("report", report.run, "Write an HTML report of a records folder."))
    import_.add_flags(add("import", import_.run, "Add other tuners' results to a records folder."))
    export.add_flags(add("export", export.run, "Write the best configs, or all trials, to a file."))
    check.add_flags(add("check", check.run, "Fail if a pinned config is wrong, or has regressed."))
    serve.add_flags(add("serve", serve.run, "Tune a file's tasks on request, over HTTP."))
    add("doctor", doctor.run, "Check this machine, and say how to fix what it lacks.")
    completion.add_flags(add("completion", completion.run, "Print a tab-completion script."))
    return parser
