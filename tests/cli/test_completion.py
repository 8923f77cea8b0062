import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import WINDOWS, aiotune, write

OFFERS = [
    ("aiotune tu", {"tune"}),
    ("aiotune tune --tri", {"--trials"}),
    ("aiotune tune ker", {"kernel.toml", "kernels"}),
    ("aiotune tune --records ker", {"kernels"}),
    ("aiotune init --kind op", {"opencl"}),
]
ASK = {
    "bash": """source ./script; COMP_WORDS=($LINE); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $(complete -p aiotune | sed -E 's/.*-F ([^ ]+).*/\\1/')
        printf '%s\\n' "${COMPREPLY[@]}" """,
    "fish": 'function aiotune; end; source ./script; complete --do-complete "$LINE"',
}


def script_for(shell):
    if WINDOWS or not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    write("script", aiotune("completion", shell).stdout)


@pytest.mark.parametrize("shell", ASK)
def test_commands_flags_choices_and_paths_are_completed(shell, monkeypatch):
    script_for(shell)
    Path("kernels").mkdir()
    Path("kernel.toml").touch()
    for line, wanted in OFFERS:
        monkeypatch.setenv("LINE", line)
        offered = subprocess.run([shell, "-c", ASK[shell]], capture_output=True, text=True).stdout
        assert {offer.split("\t")[0].rstrip("/") for offer in offered.splitlines()} == wanted, line


def test_zsh_takes_its_script():
    script_for("zsh")
    ask = 'autoload compinit; compinit -uD; eval "$(<script)"'
    ask += "; for hook in $precmd_functions; $hook; print $_comps[aiotune]"
    done = subprocess.run(["zsh", "-fc", ask], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == ("_shtab_aiotune", "")
