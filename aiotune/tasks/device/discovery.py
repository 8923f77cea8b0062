"""Finds this machine's OpenCL and CUDA devices, and picks those that a task is to use."""

import dataclasses
import functools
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
from aiotune.tasks.device.device import Device
from aiotune.tasks.task import Plan

DeviceSelector = str | int | Sequence[int] | None
"""A task's `device=`: a part of a device's name, a kind such as `gpu`, or one or more indices."""

API_NAMES = {"opencl": "OpenCL", "cuda": "CUDA"}
REMEDIES = {
    "opencl": "install the device's OpenCL driver; for the CPU, PoCL (apt install pocl-opencl-icd)",
    "cuda": "install NVIDIA's driver if nvidia-smi shows no GPU (in Docker, add --gpus all), "
    "and check that CUDA_VISIBLE_DEVICES does not hide it",
}
_PACKAGES = {"opencl": "pyopencl", "cuda": "cuda-bindings"}
_LIST_SECONDS = 60
IMPORT_AIOTUNE = (
    f"import sys; sys.path.insert(0, {str(Path(__file__).resolve().parents[3])!r}); "
    "import aiotune; del sys.path[0]\n"
)
"""The first line of a script for another process, which must run this very copy of aiotune."""
_LIST_SCRIPT = (
    f"{IMPORT_AIOTUNE}from {Device.__module__} import print_devices; print_devices(sys.argv[1])"
)


def require_selector(given: Any) -> DeviceSelector:
    indices = list(given) if isinstance(given, list | tuple | range) else [given]
    if given is None or (isinstance(given, str) and given.strip()):
        return given
    if not indices or not all(type(index) is int and index >= 0 for index in indices):
        raise InputError(
            f"device is a part of a device's name, an index or a list of indices, not {given!r}."
        )
    return sorted(set(indices))


def is_installed(api: str) -> bool:
    """Looks for the API's distribution, since any folder called `cuda` can be imported."""
    from importlib import metadata  # It is slow to import, and few tasks need it.

    return any(metadata.distributions(name=_PACKAGES[api]))


def all_devices(api: str) -> tuple[Device, ...]:
    """Every device of an API. It blocks, and raises `InputError` if there is none."""
    if not is_installed(api):
        raise missing_extra(API_NAMES[api], api, f"{_PACKAGES[api]} is not installed")
    return _list_in_subprocess(api, frozenset(os.environ.items()))


def find(api: str, selector: DeviceSelector) -> tuple[Device, ...]:
    """The selected devices, all of one model. By default, those that are like the first GPU."""
    devices, api_name = all_devices(api), API_NAMES[api]
    listing = "; ".join(f"{device.index}: {device.name}" for device in devices)
    if selector is None or isinstance(selector, str):
        word = (selector or "").casefold()
        named = [dev for dev in devices if word in f"{dev.name} {dev.driver} {api}".casefold()]
        fitting = [device for device in devices if word == device.kind] or named
        fitting.sort(key=lambda device: device.kind == "cpu")
    else:
        indices = [selector] if isinstance(selector, int) else selector
        fitting = [devices[index] for index in indices] if max(indices) < len(devices) else []
    if not fitting:
        raise InputError(f"No {api_name} device fits device={selector!r}. There are {listing}.")
    first = fitting[0]
    alike = [other for other in fitting if (other.name, other.driver) == (first.name, first.driver)]
    if len(alike) < len(fitting) and not isinstance(selector, str | None):
        raise InputError(
            f"device={selector!r} names several models, whose timings cannot be ranked together. "
            f"Make a task for each. There are {listing}."
        )
    return (first,) if first.kind == "cpu" else tuple(alike)  # CPU devices share their cores.


def with_devices(plan: Plan, devices: Sequence[Device]) -> Plan:
    """A copy of `plan` that is measured on these devices, which are all of one model."""
    first = devices[0]
    return dataclasses.replace(
        plan,
        fingerprint={**plan.fingerprint, "driver": first.driver},
        alone=first.kind == "cpu",
        device=first.name,
        devices=tuple(devices),
    )


def with_cuda_devices(plan: Plan, selector: DeviceSelector) -> Plan:
    """For a function or program that finds its GPU itself. With no `device=`, `plan` is kept."""
    return plan if selector is None else with_devices(plan, find("cuda", selector))


def cuda_devices_named(name: str | None) -> tuple[Device, ...]:
    """The CUDA devices of one model. There are none if they cannot be listed."""
    try:
        return tuple(device for device in all_devices("cuda") if device.name == name)
    except InputError:
        return ()


@functools.lru_cache(maxsize=8)
def _list_in_subprocess(api: str, environment: frozenset[tuple[str, str]]) -> tuple[Device, ...]:
    """Environment variables decide which devices are seen, so they are part of the cache's key."""
    name = API_NAMES[api]
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _LIST_SCRIPT, api],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LIST_SECONDS,
            **DETACHED,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{name}'s driver gave no answer in {_LIST_SECONDS} s.") from None
    lists = [line for line in done.stdout.splitlines() if line.startswith('[{"api"')]
    if lists:
        return tuple(Device(**fields) for fields in json.loads(lists[-1]))
    message = done.stderr.strip().rpartition("\n")[2] if done.returncode == 1 else ""
    why = f": {message or describe_exit(done.returncode)}" if done.returncode else ""
    raise InputError(f"There is no {name} device{why.rstrip('.')}. To fix it, {REMEDIES[api]}.")
