"""`aiotune completion`: prints a shell's tab-completion script, which shtab generates."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from typing import Any

from aiotune.cli.console import print_json


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell to print it for")
    command.formatter_class = RawDescriptionHelpFormatter
    command.epilog = (
        "To turn it on, add a line to the shell's start-up file:\n"
        '  ~/.bashrc                   eval "$(aiotune completion bash)"\n'
        '  ~/.zshrc, after compinit    eval "$(aiotune completion zsh)"\n'
        "  ~/.config/fish/config.fish  aiotune completion fish | source"
    )


def run(flags: Namespace) -> int:
    import shtab

    from aiotune.cli.parser import make_parser

    parser = make_parser()
    # Paths are recognised by their metavars, so that no other command has to import shtab.
    kinds = dict.fromkeys(("FILE", "MODEL", "LIBRARY", "NPZ", "ONNX"), shtab.FILE)
    kinds["DIR"] = shtab.DIRECTORY
    actions: list[Any] = list(parser._actions)
    while actions:
        action = actions.pop()
        if isinstance(action.choices, dict):
            actions += [inner for command in action.choices.values() for inner in command._actions]
        elif action.metavar in kinds:
            action.complete = kinds[action.metavar]
    script = shtab.complete(parser, flags.shell)
    if flags.json:
        print_json({"shell": flags.shell, "script": script})
    else:
        print(script)
    return 0
