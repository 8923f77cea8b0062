"""`aiotune doctor`: checks what tuning needs, and says how to get what is missing."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import aiotune as at
from aiotune.cli.console import FAILED, Line, print_result
from aiotune.core import system_faults
from aiotune.core.errors import AiotuneError
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.tasks.device.device import Device

_PROBE_SECONDS = 60
_XGBOOSTS = ("xgboost", "xgboost-cpu")  # Both install the package `xgboost`.
_HEADERS = ("cuda_runtime.h", "cuda_fp16.h", "mma.h", "cooperative_groups.h", "type_traits")
_TRY_HEADERS = f"""from aiotune.tasks.device.cuda_compiler import Nvrtc, NvrtcError
for name in {_HEADERS}:
    try:
        Nvrtc([]).compile(f"#include <{{name}}>".encode())
    except NvrtcError:
        print(name)"""
_TRY_TVM = "from aiotune.models.backend import cuda_runtime; print(cuda_runtime.why_no_gpu() or '')"
_EXTRA_REQUIREMENT = re.compile(r"""([\w.-]+)[^;]*;.*extra == ["']([\w-]+)["']""")


class Diagnosis(NamedTuple):
    name: str
    ok: bool
    detail: str
    fix: str | None = None
    required: bool = False
    present: bool = False
    """Whether what is not `ok` is there, but has a fault."""


def run(flags: Namespace) -> int:
    python = sys.version.split()[0]
    findings = [
        Diagnosis("aiotune", True, f"{at.__version__}, on Python {python}"),
        _temporary_folder(),
        _workers(),
        *_compilers(),
        _xgboost(),
    ]
    if sys.platform != "win32":
        findings.append(_package("uvloop", "a faster loop for this command"))
    findings += [*_extras(), *_devices()]
    lines = (line for finding in findings for line in _lines(finding))
    print_result(flags, [finding._asdict() for finding in findings], lines)
    return FAILED if any(finding.required and not finding.ok for finding in findings) else 0


def _lines(finding: Diagnosis) -> Iterator[Line]:
    optional = "warning" if finding.present else "absent"
    lack = ("MISSING", "bold red") if finding.required else (optional, "yellow")
    word, style = ("ok", "green") if finding.ok else lack
    yield [(f"{word:8}", style), (f"{finding.name:14}", "bold"), (finding.detail, "")]
    if finding.fix is not None:
        yield [(f"{'':22}fix: {finding.fix}", "cyan")]


def _temporary_folder() -> Diagnosis:
    from aiotune.core import machine

    try:
        folder = machine.user_folder().parent
    except (AiotuneError, OSError) as error:
        trouble: str | None = _explain(error)
    else:
        trouble = system_faults.noexec()
        if trouble is None and (skipped := system_faults.skipped_temporary_folder()):
            fix = "make that folder, let yourself write to it, or name another"
            return Diagnosis("temp folder", False, skipped, fix)
    if trouble is None:
        return Diagnosis("temp folder", True, str(folder), required=True)
    fix = "set TMPDIR to a folder with room, where you may write and run files"
    return Diagnosis("temp folder", False, trouble.partition(" Set ")[0], fix, required=True)


def _explain(error: Exception) -> str:
    return system_faults.describe(error) if isinstance(error, OSError) else str(error)


def _workers() -> Diagnosis:
    import asyncio

    try:
        task = at.Objective(lambda x: x, {"x": [1]})
        asyncio.run(at.tune(task, strategy="grid", seconds=_PROBE_SECONDS))
    except (AiotuneError, OSError) as error:
        fix = "check that TMPDIR is writable, and that no other run holds the CPU"
        return Diagnosis("workers", False, _explain(error), fix, required=True)
    return Diagnosis("workers", True, "they start and answer", required=True)


def _compilers() -> Iterator[Diagnosis]:
    from aiotune.tasks.c import toolchain

    for name, cplusplus in (("C compiler", False), ("C++ compiler", True)):
        try:
            compiler = toolchain.find(None, cplusplus=cplusplus)
            works = compiler.builds("int probe(void) { return 0; }\n")
            detail = f"{compiler.command[0]}: {compiler.version}"
            detail += "" if works else " cannot build a shared library"
        except AiotuneError as error:
            works, detail = False, str(error).partition(" Set ")[0]
        except OSError as error:
            yield Diagnosis(name, False, f"it cannot be tried: {_explain(error)}")
            continue
        variable = "CXX" if cplusplus else "CC"
        chosen = os.environ.get(variable)
        fix = f"unset or correct {variable}" if chosen else toolchain.install_hint()
        yield Diagnosis(name, works, detail, None if works else fix, required=not cplusplus)
        if works and not cplusplus:
            yield _openmp(compiler.has_openmp)


def _openmp(works: bool) -> Diagnosis:
    if works:
        return Diagnosis("OpenMP", True, "-fopenmp works")
    on_mac = "brew install llvm libomp, and set CC=$(brew --prefix llvm)/bin/clang"
    fix = on_mac if sys.platform == "darwin" else "install libomp-dev for clang, or set CC=gcc"
    return Diagnosis("OpenMP", False, "kernels that use it will run on one thread", fix)


def _probe(script: str) -> tuple[bool, str]:
    """Run a script in another process, since a broken library may crash the importer.

    Returns whether it worked, and then its output, or else its errors.
    """
    import subprocess

    from aiotune.tasks.device.discovery import IMPORT_AIOTUNE

    command = [sys.executable, "-P", "-c", IMPORT_AIOTUNE + script]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_PROBE_SECONDS} s"
    except OSError as error:
        return False, str(error)
    if done.returncode == 0:
        return True, done.stdout.strip()
    return False, done.stderr.strip() or f"status {done.returncode}"


def _package(
    name: str, purpose: str, *, distribution: str | None = None, required: bool = False
) -> Diagnosis:
    from aiotune.core.imports import install_command

    works, output = _probe(f"import {name}; print({name}.__version__)")
    if works:
        return Diagnosis(name, True, f"{output}, {purpose}", required=required)
    distribution = distribution or name
    again = ["--force-reinstall", "--no-deps"] if _version(distribution) else []
    fix = install_command(*again, distribution)
    if sys.platform == "darwin" and "libomp" in output:
        fix = "brew install libomp"
    return Diagnosis(name, False, f"{purpose}: {output.splitlines()[-1]}", fix, required)


def _xgboost() -> Diagnosis:
    from aiotune.core.imports import install_command

    installed = {name: version for name in _XGBOOSTS if (version := _version(name))}
    usual = "xgboost-cpu" if sys.platform in ("linux", "win32") else "xgboost"
    chosen = next(iter(installed), usual)
    finding = _package("xgboost", "the cost model", distribution=chosen, required=True)
    if len(installed) < len(_XGBOOSTS):
        return finding
    both = " and ".join(f"{name} {version}" for name, version in installed.items())
    clash = (
        f"{finding.detail}. {both} are both installed, in the same files: the later replaced the "
        "earlier, and uninstalling either breaks the other"
    )
    fix = (
        "aiotune works with either. To have one, uninstall both and install it. To get xgboost's "
        f"GPU support back, run: {install_command('--force-reinstall', '--no-deps', 'xgboost')}"
    )
    return Diagnosis("xgboost", False, clash, fix, required=not finding.ok, present=True)


def _extras() -> Iterator[Diagnosis]:
    from importlib import metadata

    from aiotune.core.imports import install_command

    extras: dict[str, list[str]] = {}
    for requirement in (_version("aiotune") and metadata.requires("aiotune")) or ():
        if match := _EXTRA_REQUIREMENT.match(requirement):
            extras.setdefault(match[2], []).append(match[1])
    for extra, packages in extras.items():
        missing = ", ".join(name for name in packages if not _version(name))
        detail = ", ".join(f"{name} {_version(name)}" for name in packages)
        detail = f"it lacks {missing}" if missing else detail
        fix = install_command(f"aiotune[{extra}]") if missing else None
        yield Diagnosis(f"extra {extra}", not missing, detail, fix)


def _devices() -> Iterator[Diagnosis]:
    from aiotune.core import machine
    from aiotune.core.imports import install_command
    from aiotune.tasks.device import discovery

    cores = text.count(machine.usable_cores(), "core")
    yield Diagnosis("CPU", True, f"{machine.cpu_name()}, {cores}")
    for api, title in discovery.API_NAMES.items():
        try:
            found = discovery.all_devices(api)
        except AiotuneError as error:
            installed = discovery.is_installed(api)
            detail = str(error).partition(". To fix")[0] if installed else "its extra is absent"
            fix = discovery.REMEDIES[api] if installed else install_command(f"aiotune[{api}]")
            yield Diagnosis(title, False, detail, fix)
            continue
        yield from (_device(title, device) for device in found)
        if api == "cuda" and not all(device.unsupported_reason for device in found):
            yield _cuda_headers()
            if _version("apache-tvm"):
                yield _models_on_gpu()


def _device(title: str, device: "Device") -> Diagnosis:
    detail = f"device {device.index}: {device.name} ({device.kind}, {device.driver})"
    if device.unsupported_reason is not None:
        cause, _, fix = device.unsupported_reason.partition(". ")
        detail += f" cannot tune kernels: {cause}"
        return Diagnosis(title, False, detail, fix[:1].lower() + fix[1:] or None, present=True)
    if device.exclusive:
        detail += ", in exclusive mode: no other process may use it during tuning"
    return Diagnosis(title, True, detail)


def _cuda_headers() -> Diagnosis:
    from aiotune.core.imports import install_command

    works, output = _probe(_TRY_HEADERS)
    if works and not output:
        return Diagnosis("CUDA headers", True, f"{', '.join(_HEADERS)} compile")
    detail = f"cannot include {', '.join(output.split())}" if works else output.splitlines()[-1]
    return Diagnosis("CUDA headers", False, detail, install_command("aiotune[cuda]"))


def _models_on_gpu() -> Diagnosis:
    works, output = _probe(_TRY_TVM)
    if works and not output:
        return Diagnosis("GPU models", True, "TVM's CUDA runtime finds the GPU")
    return Diagnosis("GPU models", False, output.splitlines()[-1], present=True)


def _version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
