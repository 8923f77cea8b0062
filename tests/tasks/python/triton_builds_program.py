"""Tunes Triton kernels that are really compiled, for a GPU that is not there. It prints JSON.

The run worker's driver is a FAKE of an A100, which loads and launches nothing.
"""

import json
import os
import types

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import aiotune as at
from tests.helpers import SharedLog

LOG, HOST_TEMPORARY = SharedLog(os.path.abspath("compilations")), os.environ["TMPDIR"]


def fake_driver():
    def launcher(source, metadata):
        return lambda *arguments: LOG.write("launch", role(), source.name)

    utils = types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1024},
        load_binary=lambda *arguments: (None, 1, 32, 0, 1024),
    )
    return types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 80, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
        launcher_cls=launcher,
        utils=utils,
    )


def role():
    return "run" if os.environ["TMPDIR"] == HOST_TEMPORARY else "build"


def note_compilation(src, metadata, cache_hit, **others):
    LOG.write("hit" if cache_hit else "compile", role(), src.name, metadata["arch"])


def arguments(rng):
    if role() == "run":
        triton.runtime.driver.set_active(fake_driver())
    triton.knobs.compilation.listener = note_compilation
    device = triton.runtime.driver.active.get_active_torch_device()
    return at.inout(torch.zeros(4096, device=device)), torch.full((1,), 48).to(device)


@triton.jit
def square(x, SIDE: tl.constexpr):
    tl.static_assert(SIDE >= 16, "a dot needs 16 columns")
    places = x + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tile = tl.load(places).to(tl.float16)
    tl.store(places, tl.dot(tile, tile))


@triton.jit
def checked(x, SIDE: tl.constexpr):
    square(x, SIDE)


@triton.jit
def fill(x, n, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < n)


def two_kernels(x, count, side):
    assert x.is_cuda or role() == "run"
    checked[(1,)](x, side)
    fill[(1,)](torch.empty(16, device=x.device), 16, 16)


def reads_data(x, count, block):
    fill[(1,)](x, int(count.item()), block)


def miscounts(x, count, block):
    fill[(1,)](x, 3, block)


tasks = [
    at.Function(two_kernels, {"side": [8, 16, 64]}, args=arguments),
    at.Function(reads_data, {"block": [32]}, args=arguments),
    at.Function(miscounts, {"block": [3, 4]}, args=arguments),
]
options = {"confirm": False, "workers": 1, "timing": at.Timing(number=1, repeat=1)}
result = at.tune_sync(tasks, strategy="grid", run_timeout=60, **options)
trials = {
    f"{name} {next(iter(trial.config.values()))}": [trial.status, trial.error]
    for name in ("two_kernels", "reads_data", "miscounts")
    for trial in result[name].trials
}
print(json.dumps({"trials": trials, "log": LOG.lines()}))
