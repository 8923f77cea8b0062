"""Turns what a user says of a target into what TVM needs."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from aiotune.core import machine
from aiotune.core.errors import InputError, did_you_mean
from aiotune.models.backend import cuda_runtime
from aiotune.models.backend.host_support import (
    architecture,
    features_of,
    has_amx,
    host_spec,
    triple_of,
    unsupported_reason,
)
from aiotune.models.backend.tvm_import import tvm
from aiotune.models.types import AMX, Cpu, Target

_TRIPLES = ("x86_64-linux-gnu", "aarch64-linux-gnu")
_CUDA_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
# LLVM takes these names, and gives them to the host's CPU, but does not list them.
_CPU_ALIASES = {"apple-m1": "apple-a14", "apple-m2": "apple-a15", "apple-m3": "apple-a16"}
_CPU_ALIASES |= {"cobalt-100": "neoverse-n2"}
_USUAL_CACHES = {1: 32 << 10, 2: 512 << 10}
_FORMS = "Give a CPU (skylake, neoverse-n1), 'llvm -mcpu=...', cuda, or 'cuda -arch=sm_80'."


def resolve(given: str | Mapping[str, Any] | None, threads: int) -> Target:
    try:
        spec = dict(given) if isinstance(given, Mapping) else _parse(given or "llvm")
        if spec.get("kind") not in ("llvm", "cuda"):
            raise InputError(f"The target {given!r} is neither a CPU nor CUDA. {_FORMS}")
        target = _cpu(spec, threads) if spec["kind"] == "llvm" else _cuda(spec)
        tvm.target.Target(target.spec)
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot use the target {given!r}: {reason}. {_FORMS}") from None
    return target


def _parse(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        return dict(json.loads(text))
    kind, *flags = shlex.split(text)
    if "/" in kind:
        return dict(json.loads(str(tvm.target.Target(kind))))
    spec: dict[str, Any] = {"kind": kind if kind in ("llvm", "cuda") else "llvm"}
    if kind not in ("llvm", "cuda", "host", "native", "cpu"):
        spec["mcpu"] = kind
    for flag in flags:
        name, _, value = flag.lstrip("-").partition("=")
        spec[name] = (
            value.split(",") if name == "mattr" else int(value) if value.isdigit() else value
        )
    return spec


def _cpu(spec: dict[str, Any], threads: int) -> Target:
    is_host = spec.get("mcpu") == "native" or not spec.keys() & {"mcpu", "mtriple"}
    if is_host:
        host = host_spec()
        if "mattr" in host:  # The user's flags come last, so they prevail.
            host["mattr"] += spec.get("mattr", ())
        spec |= host
    if "mcpu" in spec and not is_host:
        here = tvm.target.codegen.llvm_get_system_triple()
        triples = [spec["mtriple"]] if "mtriple" in spec else [here, *_TRIPLES]
        cpus = {triple: _cpus_of(triple) for triple in triples}
        triple = next((triple for triple in triples if spec["mcpu"] in cpus[triple]), None)
        if triple is None:
            hint = did_you_mean(spec["mcpu"], [cpu for names in cpus.values() for cpu in names])
            raise InputError(f"There is no target or CPU {spec['mcpu']!r}.{hint} {_FORMS}")
        spec |= {} if triple == here else {"mtriple": triple}
    if triple_of(spec).endswith("-windows-msvc"):
        # Code for Microsoft's linker needs `__chkstk` and `_fltused`, which MinGW lacks.
        spec["mtriple"] = triple_of(spec).removesuffix("msvc") + "gnu"
    threads = spec.setdefault("num-cores", threads)
    label = " ".join([spec.get("mcpu") or spec["mtriple"], *spec.get("mattr", ())])
    why_not = unsupported_reason(spec)
    cpu = _describe(spec, is_host=is_host, runs_here=why_not is None)
    return Target(spec, label, threads, why_not, cpu=cpu)


def _describe(spec: dict[str, Any], *, is_host: bool, runs_here: bool) -> Cpu:
    features = features_of(spec)
    features |= {AMX} if has_amx(spec, is_host=is_host, runs_here=runs_here) else set()
    lanes = 16 if "avx512f" in features else 8 if "avx" in features else 4
    registers = 32 if lanes == 16 or architecture(spec) == "aarch64" else 16
    caches = machine.cache_sizes() if runs_here else {}
    l1, l2 = (caches.get(level, usual) for level, usual in _USUAL_CACHES.items())
    return Cpu(lanes, registers, spec["num-cores"], l1, l2, tuple(sorted(features)))


def _cpus_of(triple: str) -> list[str]:
    target = tvm.target.Target({"kind": "llvm", "mtriple": triple})
    listed = [str(name) for name in tvm.target.codegen.llvm_get_cpu_archlist(target)]
    return listed + [alias for alias, name in _CPU_ALIASES.items() if name in listed]


def _cuda(spec: dict[str, Any]) -> Target:
    if (why_not := cuda_runtime.why_no_gpu()) is None:
        spec.setdefault("arch", cuda_runtime.own_architecture())
    elif "arch" not in spec:
        raise InputError(
            f"Cannot use a GPU: {why_not}. To compile for one elsewhere, say which: "
            "--target 'cuda -arch=sm_80'."
        )
    name = None if why_not else str(tvm.cuda().device_name)
    if (why_not := unsupported_reason(spec)) is None:
        cuda_runtime.require_compiler()
    return Target(_CUDA_LIMITS | spec, f"cuda {spec['arch']}", 1, why_not, name)
