"""`aiotune doctor`: try what tuning needs, and say how to get what is missing."""

import asyncio
import dataclasses
import os
import platform
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from importlib import metadata

from aiotune import __version__
from aiotune.cli import FAILED
from aiotune.cli.output import Line, print_json, print_lines
from aiotune.core import machine
from aiotune.core.errors import AiotuneError
from aiotune.core.imports import install_command
from aiotune.tasks.c import toolchain
from aiotune.tasks.device import discovery
from aiotune.ui import text

_PROBE_SECONDS = 60
_EXTRA = re.compile(r"""([\w.-]+)[^;]*;.*extra == ["']([\w-]+)["']""")


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str
    fix: str | None = None
    required: bool = False


def run(flags: Namespace) -> int:
    findings = [
        Finding("aiotune", True, f"{__version__}, on Python {platform.python_version()}"),
        _workers(),
        *_compilers(),
        _package("xgboost", "the cost model", required=True),
        *(
            []
            if sys.platform == "win32"
            else [_package("uvloop", "a faster loop for this command")]
        ),
        *_extras(),
        *_devices(),
    ]
    if flags.json:
        print_json([dataclasses.asdict(finding) for finding in findings])
    else:
        print_lines(line for finding in findings for line in _lines(finding))
    return FAILED if any(one.required and not one.ok for one in findings) else 0


def _lines(finding: Finding) -> Iterator[Line]:
    lack = ("MISSING", "bold red") if finding.required else ("absent", "yellow")
    word, style = ("ok", "green") if finding.ok else lack
    yield [(f"{word:8}", style), (f"{finding.name:14}", "bold"), (finding.detail, "")]
    if finding.fix is not None:
        yield [(f"{'':22}fix: {finding.fix}", "cyan")]


def _workers() -> Finding:
    try:
        from aiotune import Objective, tune

        task = Objective(lambda x: x, {"x": [1]})
        asyncio.run(tune(task, strategy="grid", seconds=_PROBE_SECONDS))
    except AiotuneError as error:
        fix = "check that TMPDIR is writable, and that no other run holds the CPU"
        return Finding("workers", False, str(error), fix, required=True)
    return Finding("workers", True, "they start and answer", required=True)


def _compilers() -> Iterator[Finding]:
    for name, cplusplus in (("C compiler", False), ("C++ compiler", True)):
        try:
            compiler = toolchain.find(None, cplusplus=cplusplus)
            works = compiler.builds("int probe(void) { return 0; }\n")
            detail = f"{compiler.command[0]}: {compiler.version}"
            detail += "" if works else " cannot build a shared library"
        except AiotuneError as error:
            works, detail = False, str(error).partition(" Set ")[0]
        variable = "CXX" if cplusplus else "CC"
        fix = (
            f"unset or correct {variable}" if os.environ.get(variable) else toolchain.install_hint()
        )
        yield Finding(name, works, detail, None if works else fix, required=not cplusplus)
        if works and not cplusplus:
            yield _openmp(compiler)


def _openmp(compiler: toolchain.CCompiler) -> Finding:
    if compiler.has_openmp:
        return Finding("OpenMP", True, "-fopenmp works")
    on_mac = "brew install llvm libomp, and set CC=$(brew --prefix llvm)/bin/clang"
    fix = on_mac if sys.platform == "darwin" else "install libomp-dev for clang, or set CC=gcc"
    return Finding("OpenMP", False, "kernels that use it will run on one thread", fix)


def _package(name: str, purpose: str, *, required: bool = False) -> Finding:
    """Imported in another process, since a broken library may crash the one that tries."""
    done = _try([sys.executable, "-P", "-c", f"import {name}; print({name}.__version__)"])
    if done.returncode == 0:
        return Finding(name, True, f"{done.stdout.strip()}, {purpose}", required=required)
    reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
    fix = install_command("--force-reinstall", name) if _version(name) else install_command(name)
    if sys.platform == "darwin" and "libomp" in done.stderr:
        fix = "brew install libomp"
    return Finding(name, False, f"{purpose}: {reason}", fix, required)


def _extras() -> Iterator[Finding]:
    extras: dict[str, list[str]] = {}
    for requirement in (_version("aiotune") and metadata.requires("aiotune")) or ():
        if match := _EXTRA.match(requirement):
            extras.setdefault(match[2], []).append(match[1])
    for extra, packages in extras.items():
        missing = not all(map(_version, packages))
        detail = ", ".join(f"{one} {_version(one) or 'is not installed'}" for one in packages)
        fix = install_command(f"aiotune[{extra}]") if missing else None
        yield Finding(f"extra {extra}", not missing, detail, fix)


def _devices() -> Iterator[Finding]:
    cores = text.count(machine.usable_cores(), "core")
    yield Finding("CPU", True, f"{machine.cpu_name()}, {cores}")
    for api, title in discovery.API_NAMES.items():
        try:
            found = discovery.all_devices(api)
        except AiotuneError as error:
            installed = discovery.is_installed(api)
            detail = str(error).partition(". To fix")[0] if installed else "its extra is absent"
            fix = discovery.REMEDIES[api] if installed else install_command(f"aiotune[{api}]")
            yield Finding(title, False, detail, fix)
            continue
        for one in found:
            detail = f"device {one.index}: {one.name} ({one.kind}, {one.driver})"
            yield Finding(
                title,
                True,
                detail,
                one.unsupported_reason and f"for kernels, {one.unsupported_reason}",
            )


def _try(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
