"""Turns flags that were written for nvcc into NVRTC's options, for the GPU at hand."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from aiotune.core.errors import InputError
from aiotune.tasks.device.device import Device

_TARGETS = {"-arch", "--gpu-architecture", "-gencode", "--generate-code", "-code", "--gpu-code"}
_FOR_PTXAS = {"-Xptxas", "--ptxas-options"}
_STANDARD = {"-std", "--std"}
_HOST_TOOLS = {"-Xcompiler", "--compiler-options", "-ccbin", "--compiler-bindir", "--optimize"}
_HOST_TOOLS |= {"-Xlinker", "--linker-options"}
_WITH_VALUE = _TARGETS | _FOR_PTXAS | _STANDARD | _HOST_TOOLS
_NO_EFFECT = re.compile(
    r"-O\d?|-g|-m64|-c|-cubin|-shared|-lcuda(rt)?|-lm|-L.+|-Wno-deprecated-gpu-targets"
    r"|--?expt-relaxed-constexpr|--?(expt-)?extended-lambda"
)
"""Flags for the host's code, or that allow what NVRTC allows anyway. Device code is always -O3."""
_ANY_GPU = {"native", "all", "all-major"}
_ARCHITECTURE = re.compile(r"\b(?:sm|compute)_(\d+)([af]?)\b")
_FIRST_WITH_OWN_FEATURES = 90  # From Hopper on, instructions such as wgmma need the suffix `a`.


class Architecture(NamedTuple):
    number: int
    suffix: str = ""
    """`a` for the features of this one architecture, or `f` for those of its family."""

    def __str__(self) -> str:
        return f"{self.number}{self.suffix}"

    def binary_runs_on(self, capability: int) -> bool:
        if self.suffix == "a":
            return self.number == capability
        return self.number // 10 == capability // 10 and self.number <= capability

    def ptx_runs_on(self, capability: int) -> bool:
        return self.binary_runs_on(capability) if self.suffix else self.number <= capability


def architectures_in(text: str) -> list[Architecture]:
    return [Architecture(int(number), suffix) for number, suffix in _ARCHITECTURE.findall(text)]


def nvrtc_options(flags: Sequence[str], device: Device, known: Collection[int]) -> list[str]:
    """`known` has the architectures that NVRTC compiles for."""
    options, targets, words = [], [], iter(flags)
    for word in words:
        name, equals, value = word.partition("=")
        if name in _WITH_VALUE and not equals:
            value = next(words, "")
        if name in _TARGETS:
            targets.append(value)
        elif name in _FOR_PTXAS:
            options += [f"--ptxas-options={part}" for part in value.split(",")]
        elif name in _STANDARD:
            options.append(f"--std={value}")
        elif name not in _HOST_TOOLS and not _NO_EFFECT.fullmatch(word):
            options.append(word)
    return [f"--gpu-architecture={_target(targets, device, known)}", *options]


def _target(asked: Sequence[str], device: Device, known: Collection[int]) -> str:
    """The best of the architectures asked for. As with nvcc, an older one's PTX may stand in."""
    capability, text = device.architecture, " ".join(asked)
    offered = architectures_in(text)
    if not asked or _ANY_GPU.intersection(asked):
        offered += map(Architecture, known)
        offered += [Architecture(capability, "a")] if capability >= _FIRST_WITH_OWN_FEATURES else []
    gpu = f"{device.name} (sm_{capability}; {device.driver})"
    usable = [arch for arch in offered if arch.number in known and arch.ptx_runs_on(capability)]
    if not usable:
        raise InputError(
            f"NVRTC cannot build {text or 'anything'} for {gpu}. Leave the architecture out of "
            "flags, and the GPU's own is used."
        )
    best = max(usable)
    wants_ptx = "compute_" in text and "sm_" not in text
    if best.binary_runs_on(capability) and not (wants_ptx and device.reads_ptx):
        return f"sm_{best}"
    if not device.reads_ptx:
        raise InputError(
            f"Code for sm_{best} runs on {gpu} only as PTX, which a driver that is older than "
            "NVRTC cannot read. Leave the architecture out of flags, or update the driver."
        )
    return f"compute_{best}"
