"""Finds this machine's OpenCL and CUDA devices, and picks those that a task is to use."""

import dataclasses
import functools
import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.imports import missing_extra
from aiotune.process.exit_status import describe_exit
from aiotune.process.transport import DETACHED
from aiotune.tasks.device import list_devices as surveyor
from aiotune.tasks.device.device import Device
from aiotune.tasks.task import Plan

Wish = str | int | Sequence[int] | None
"""A part of a device's name, a kind such as `gpu`, or one or more indices."""

TITLES = {"opencl": "OpenCL", "cuda": "CUDA"}
REMEDIES = {
    "opencl": "install the device's OpenCL driver; for the CPU, PoCL (apt install pocl-opencl-icd)",
    "cuda": "check that nvidia-smi shows a GPU, and CUDA_VISIBLE_DEVICES",
}
_PACKAGES = {"opencl": "pyopencl", "cuda": "cuda-bindings"}
_SURVEY_SECONDS = 60
_SURVEY = (
    f"import sys; sys.path.insert(0, {str(Path(__file__).resolve().parents[3])!r}); "
    f"import aiotune; del sys.path[0]; from {surveyor.__name__} import main; main(sys.argv[1])"
)


def require_wish(given: Any) -> Wish:
    indices = list(given) if isinstance(given, list | tuple | range) else [given]
    if given is None or (isinstance(given, str) and given.strip()):
        return given
    if not indices or not all(type(index) is int and index >= 0 for index in indices):
        raise InputError(
            f"device is a part of a device's name, an index or a list of indices, not {given!r}."
        )
    return sorted(set(indices))


def is_installed(api: str) -> bool:
    """By its package, since any folder called `cuda` can be imported."""
    return any(importlib.metadata.distributions(name=_PACKAGES[api]))


def survey(api: str) -> tuple[Device, ...]:
    """All of them, or an `InputError` if there is none. It blocks."""
    if not is_installed(api):
        raise missing_extra(TITLES[api], api, f"{_PACKAGES[api]} is not installed")
    return _survey(api, frozenset(os.environ.items()))


def find(api: str, wish: Wish) -> tuple[Device, ...]:
    """The devices of one model. By default, those that are like the first GPU."""
    devices = survey(api)
    listing = "; ".join(f"{device.index}: {device.name}" for device in devices)
    if wish is None or isinstance(wish, str):
        word = (wish or "").casefold()
        fitting = [one for one in devices if word == one.kind] or [
            one for one in devices if word in f"{one.name} {one.driver} {api}".casefold()
        ]
        fitting.sort(key=lambda one: one.kind == "cpu")
    else:
        indices = [wish] if isinstance(wish, int) else wish
        fitting = [devices[index] for index in indices] if max(indices) < len(devices) else []
    if not fitting:
        raise InputError(f"No {TITLES[api]} device fits device={wish!r}. There are {listing}.")
    first = fitting[0]
    alike = [one for one in fitting if (one.name, one.driver) == (first.name, first.driver)]
    if len(alike) < len(fitting) and not isinstance(wish, str | None):
        raise InputError(
            f"device={wish!r} names several models, whose timings cannot be ranked together. Make "
            f"a task for each. There are {listing}."
        )
    return (first,) if first.kind == "cpu" else tuple(alike)  # CPU devices share their cores.


def on(plan: Plan, devices: Sequence[Device]) -> Plan:
    """The plan, to be measured on these like devices."""
    first = devices[0]
    return dataclasses.replace(
        plan,
        fingerprint={**plan.fingerprint, "driver": first.driver},
        alone=first.kind == "cpu",
        device=first.name,
        devices=tuple(devices),
    )


def on_cuda(plan: Plan, wish: Wish) -> Plan:
    """For code that finds its GPU by itself, and runs on the CPU unless a device is wished for."""
    return plan if wish is None else on(plan, find("cuda", wish))


def cuda_devices_named(name: str | None) -> tuple[Device, ...]:
    """None, if they cannot be looked for."""
    try:
        return tuple(one for one in survey("cuda") if one.name == name)
    except InputError:
        return ()


@functools.lru_cache(maxsize=8)
def _survey(api: str, environment: frozenset[tuple[str, str]]) -> tuple[Device, ...]:
    """Variables decide which devices are seen, so they are part of the cache's key."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _SURVEY, api],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SURVEY_SECONDS,
            **DETACHED,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{TITLES[api]}'s driver gave no answer in {_SURVEY_SECONDS} s.") from None
    lists = [line for line in done.stdout.splitlines() if line.startswith('[{"api"')]
    if lists:
        return tuple(Device(**facts) for facts in json.loads(lists[-1]))
    said = done.stderr.strip().rpartition("\n")[2] if done.returncode == 1 else ""
    why = f": {said or describe_exit(done.returncode)}" if done.returncode else ""
    raise InputError(
        f"There is no {TITLES[api]} device{why.rstrip('.')}. To fix it, {REMEDIES[api]}."
    )
