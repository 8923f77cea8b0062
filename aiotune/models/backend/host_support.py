"""Whether this machine can run a target's code."""

import platform
import re
from typing import Any

import tvm

# LLVM lists tuning hints among a CPU's features. These are the ones that add instructions.
_INSTRUCTIONS = re.compile(
    r"(sse|ssse|avx|fma|bmi|sve|sme)[\w.]*|amx-\w+|f16c|xop|gfni|dotprod|fullfp16|bf16|i8mm"
)


def unsupported_reason(spec: dict[str, Any]) -> str | None:
    """Why code for a target cannot run on this machine, if it cannot."""
    if spec["kind"] != "llvm":
        return None if tvm.device(spec["kind"]).exist else "this machine has no such GPU"
    codegen = tvm.target.codegen
    here = codegen.llvm_get_system_triple()
    if _architecture(spec.get("mtriple", here)) != _architecture(here):
        return f"this machine is {platform.machine()}"
    host = features_of({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    lacking = sorted(filter(_INSTRUCTIONS.fullmatch, features_of(spec) - host))
    return f"this CPU lacks {', '.join(lacking)}" if lacking else None


def _architecture(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def features_of(spec: dict[str, Any]) -> set[str]:
    features = {*map(str, tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(spec)))}
    flags = spec.get("mattr", ())
    features |= {flag[1:] for flag in flags if flag.startswith("+")}
    return features - {flag[1:] for flag in flags if flag.startswith("-")}


def device_of(spec: dict[str, Any]) -> Any:
    return tvm.device(spec["kind"])


def to_device(array: Any, device: Any) -> Any:
    return tvm.runtime.tensor(array, device)
