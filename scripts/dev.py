"""Everyday commands. All but gpu make or update the project's own environment, in .venv, first.

python3 scripts/dev.py example [FLAGS]      tune the matmul example
python3 scripts/dev.py test [FLAGS]         run the tests
python3 scripts/dev.py lint                 ruff, mypy and import-linter
python3 scripts/dev.py bench NAME [FLAGS]   run benchmarks/NAME.py
python3 scripts/dev.py smoke [FLAGS]        run every benchmark at a tiny size
python3 scripts/dev.py gpu [FLAGS]          run the GPU's tests and benchmarks, installing nothing
"""

import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
WINDOWS = sys.platform == "win32"
BIN = VENV / ("Scripts" if WINDOWS else "bin")
PYTHON = BIN / ("python.exe" if WINDOWS else "python")
WINDOWS_ONLY = [
    f"aiotune/process/{name}.py"
    for name in ("win32", "trees/windows", "filelock", "supervisor", "transport")
]
OLDEST_PYTHON = (3, 11)
WITHOUT_TVM = {("darwin", "x86_64"), ("win32", "arm64")}


def run(*command):
    status = subprocess.run(command, cwd=ROOT).returncode
    if status != 0:
        sys.exit(status if status > 0 else 128 - status)


def requirements(group, system, machine):
    """What a dependency group needs, with each extra that has wheels for that platform."""
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    extras = ["web"] if group else []
    if group in ("test", "bench"):
        extras += ["numba", "dask", "opencl"]
        extras += ["cuda"] if system != "darwin" else []
        extras += ["models"] if (system, machine.lower()) not in WITHOUT_TVM else []
    itself = f".[{','.join(extras)}]" if extras else "."
    return [itself, *(project["dependency-groups"][group] if group else [])]


def install(group=None):
    """Install the project and a dependency group, unless that is done already."""
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    wanted = hashlib.sha256(os.fsencode(ROOT) + project.encode()).hexdigest()
    stamp = VENV / f"installed-{group or 'project'}"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {VENV} ...", file=sys.stderr, flush=True)
    if not PYTHON.exists() and subprocess.run([sys.executable, "-m", "venv", VENV]).returncode:
        shutil.rmtree(VENV, ignore_errors=True)
        sys.exit("Cannot make an environment. On Debian and Ubuntu: sudo apt install python3-venv")
    packages = requirements(group, sys.platform, platform.machine())
    installer = [PYTHON, "-m", "pip", "install", "--no-compile"]
    if uv := shutil.which("uv"):  # It takes a fraction of pip's time.
        installer = [uv, "pip", "install", "--python", PYTHON]
    run(*installer, "--quiet", "--editable", *packages)
    stamp.write_text(wanted)


def tool(*command):
    # Ctrl-C is the tool's to handle: we wait, so that its last words are not lost.
    signal.signal(signal.SIGINT, lambda *_: None)
    run(*command)


def main(command="", *rest):
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"aiotune needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if command == "example":
        install()
        flags = rest or ("--seconds", "15", "--no-records")
        tool(PYTHON, "-m", "aiotune", "tune", "examples/matmul.py", *flags)
    elif command in ("test", "smoke"):
        install("test" if command == "test" else "bench")
        if command == "smoke":
            rest = ("benchmarks/test_smoke.py", *rest)
        # Thousands of workers would each compile their imports anew.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        # Tests share the cores, so an idle thread that spins in one worker only slows the others.
        os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive")
        # Many tests wait for a timeout, so it takes three processes to fill two cores.
        tool(PYTHON, "-m", "pytest", "--numprocesses=3", *rest)
    elif command == "lint":
        install("lint")
        tool(BIN / "ruff", "check", ".")
        tool(BIN / "ruff", "format", "--check", ".")
        tool(BIN / "mypy")
        tool(BIN / "mypy", "--platform", "win32", "--follow-imports", "silent", *WINDOWS_ONLY)
        tool(BIN / "lint-imports", "--no-cache")
    elif command == "bench" and rest:
        install("bench")
        tool(PYTHON, f"benchmarks/{rest[0]}.py", *rest[1:])
    elif command == "gpu":
        tool(sys.executable, "scripts/gpu.py", *rest)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
