"""The flags of `aiotune completion`."""

import argparse


def add_completion(command: argparse.ArgumentParser) -> None:
    command.add_argument("shell", choices=("bash", "zsh", "fish"))
    command.formatter_class = argparse.RawDescriptionHelpFormatter
    command.epilog = (
        "To turn it on, add a line to the shell's start-up file:\n"
        '  ~/.bashrc                   eval "$(aiotune completion bash)"\n'
        '  ~/.zshrc, after compinit    eval "$(aiotune completion zsh)"\n'
        "  ~/.config/fish/config.fish  aiotune completion fish | source"
    )
