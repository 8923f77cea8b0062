"""The instruction sets of targets and of this machine, and whether it can run a target's code.

A CPU's name does not tell what it can run: a virtual machine may mask some of its instruction
sets, or give it the model number of another CPU.
"""

import ctypes
import functools
import platform
import re
from pathlib import Path
from typing import Any

from aiotune.models.backend import cuda_runtime
from aiotune.models.backend.tvm_import import tvm
from aiotune.models.types import AMX, AMX_REQUEST

_X86 = """
    sse3 ssse3 sse4.1 sse4.2 sse4a popcnt lzcnt movbe bmi bmi2 tbm f16c fma fma4 xop gfni
    avx avx2 avxifma avxvnni avxvnniint8 avxvnniint16 avx10.1 avx10.2
    avx512f avx512bw avx512cd avx512dq avx512vl avx512ifma avx512vbmi avx512vbmi2 avx512vnni
    avx512bitalg avx512vpopcntdq avx512fp16 egpr ndd nf ccmp ppx push2pop2 zu
"""
_ARM_IN_CPUINFO = {
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
    "fp16fml": "asimdfhm",
    "rdm": "asimdrdm",
    "i8mm": "i8mm",
    "sha3": "sha3",  # It has three-way logic.
    "sve": "sve",
    "sve2": "sve2",
}
INSTRUCTION_SETS = frozenset([*_X86.split(), *_ARM_IN_CPUINFO])
"""Those beyond x86-64 and ARMv8 that LLVM may use for arithmetic. It uses others, such as AMX, SME
and AES, only where a kernel names their instructions."""

_WORTH_ADDING = {"avx", "avx2", "fma", "f16c", "avxvnni", "dotprod"}
_WORTH_ADDING |= {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}
"""The sets by which kernels are chosen. Adding any other to the host's target would gain nothing,
and its records would no longer match."""


def host_spec() -> dict[str, Any]:
    """This machine's CPU by name, with corrections only where the name misleads."""
    spec: dict[str, Any] = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
    named, real = features_of(spec), host_features()
    added = (real - named) & _WORTH_ADDING
    if "avx512vnni" in real:
        added -= {"avxvnni"}  # The same instructions, on narrower vectors.
    # Removals come last, as adding a set also adds those that it implies.
    flags = [f"+{name}" for name in sorted(added)] + [f"-{name}" for name in sorted(named - real)]
    return spec | {"mattr": flags} if flags else spec


def features_of(spec: dict[str, Any]) -> frozenset[str]:
    """The instruction sets that code for a target may use."""
    features = tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(spec))
    return INSTRUCTION_SETS.intersection(map(str, features))


def host_features() -> frozenset[str]:
    """The instruction sets that this machine runs. Where the system is silent, the name decides."""
    named = features_of({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    reported = _reported_features()
    return frozenset(name for name in INSTRUCTION_SETS if reported.get(name, name in named))


@functools.cache
def _reported_features() -> dict[str, bool]:
    found = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    reported = {str(name): bool(int(present)) for name, present in found.items()}
    if platform.system() == "Linux" and platform.machine() == "aarch64":  # LLVM reads only a few.
        listed = re.search(r"^Features\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        if listed:
            reported |= {name: flag in listed[1].split() for name, flag in _ARM_IN_CPUINFO.items()}
    return reported


def has_amx(spec: dict[str, Any], *, is_host: bool, runs_here: bool) -> bool:
    """Whether a target's int8 kernels may use AMX. The host's name need not tell that it has it."""
    if {f"-{AMX}", "-amx-tile"} & set(spec.get("mattr", ())) or "avx512bw" not in features_of(spec):
        return False
    if system_of(spec) != "Linux":  # The kernels ask for the tiles by Linux's system call.
        return False
    is_named = AMX in map(str, tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(spec)))
    return (is_host or is_named) and (not runs_here or _host_permits_amx())


def _host_permits_amx() -> bool:
    if platform.system() != "Linux" or not _reported_features().get(AMX):
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST)) == 0)


def unsupported_reason(spec: dict[str, Any]) -> str | None:
    """Why code for a target cannot run on this machine, if it cannot."""
    if spec["kind"] != "llvm":
        return cuda_runtime.why_no_gpu(spec["arch"])
    if architecture(spec) != architecture({}):
        return f"this machine is {platform.machine()}"
    if system_of(spec) != system_of({}):
        return f"this machine runs {system_of({})}"
    lacking = sorted(features_of(spec) - host_features())
    return f"this CPU lacks {', '.join(lacking)}" if lacking else None


def triple_of(spec: dict[str, Any]) -> str:
    return str(spec.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())


def architecture(spec: dict[str, Any]) -> str:
    """The first part of the target's triple, such as `x86_64` or `aarch64`."""
    return triple_of(spec).partition("-")[0].replace("arm64", "aarch64")


def system_of(spec: dict[str, Any]) -> str:
    """The operating system that the target's triple names. Linux stands for all that use ELF."""
    triple = triple_of(spec)
    if re.search("windows|mingw", triple):
        return "Windows"
    return "macOS" if re.search("darwin|macos", triple) else "Linux"
