"""One small task of each kind that builds, whose knob WAY says how a candidate behaves."""

import atexit
import enum
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.tasks.c import toolchain
from aiotune.tasks.device import discovery
from tests.helpers import write

Way = enum.IntEnum("Way", "FINE SLOW WRONG CRASH HANG OVERRUN MEDDLE BROKEN ADD CONSTANT", start=0)
N = 1000
X = np.arange(N, dtype=np.float32)
CHECKING = {"args": (at.out(N, np.float32), X, N, 2), "reference": lambda x, n, by: x * by}

_BODY = """
#if WAY == 7
    no such thing;
#endif
    if (i >= n) return;
    out[i] = in[i] * (WAY == 9 ? FACTOR : by) + (WAY == 2) + (WAY == 8 ? out[i] : 0);
    for (volatile int turn = 0; WAY == 1 && turn < 20000; turn++) {}
    if (WAY == 3) out[i + ((long)n << 35)] = 1;
    for (volatile long turn = 0; WAY == 4 && in[i] == 1 && turn < 20000000000; turn++) {}
    if (WAY == 5 && i == 0) out[n + 500] = 0;
    if (WAY == 6 && i == 0) in[0] = -1;
}
"""
OPENCL = f"""#define FACTOR by
__kernel void scale(__global float *out, __global float *in, int n, float by) {{
    int i = get_global_id(0);{_BODY}"""
CUDA = f"""namespace table {{ __constant__ float factors[4]; }}
#define FACTOR table::factors[1]
template <int way> __global__ void scale(float *out, float *in, int n, float by) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;{_BODY}"""
PROGRAM = """#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(void) {
#if WAY == 7
    no such thing;
#endif
    if (WAY == 1) usleep(100000);
    if (WAY == 3) *(volatile int *)0 = 1;
    if (WAY == 4) { puts("stuck"); fflush(stdout); sleep(45); }
    printf("%d\\n", 42 + (WAY == 2));
}
"""


def command(space, suffix="", **options):
    compiler = toolchain.find(None, cplusplus=False).command
    write("scale.c", PROGRAM + suffix)
    build = [*compiler, "-DWAY={WAY}", "scale.c", "-o", "scale"]
    return at.Command(["./scale"], build, space, **{"output": "stdout", "expect": "42"} | options)


def opencl(space, suffix="", **options):
    usual = {"problem_size": N, "local_size": 64, "device": "cpu", **CHECKING}
    return at.OpenCLKernel(OPENCL + suffix, "scale", space, **usual | options)


def cuda(space, suffix="", **options):
    usual = {"problem_size": N, "block": 64, "name": "scale", **CHECKING}
    return at.CudaKernel(CUDA + suffix, "scale<WAY>", space, **usual | options)


@functools.cache
def has_device(api, wish=None):
    try:
        return bool(discovery.find(api, wish))
    except at.InputError:
        return False


def require_pocl():
    if not has_device("opencl", "Portable"):
        pytest.skip("needs pyopencl and PoCL")


def use_fake_gpus(monkeypatch, names="Fake A1"):
    """Has NVIDIA's real bindings load `fake_libcuda.c`. Returns what reads the fake's log."""
    if sys.platform != "linux" or not discovery.is_installed("cuda"):
        pytest.skip("needs Linux and the cuda extra")
    monkeypatch.setenv("LD_LIBRARY_PATH", _fake_library_folder())
    monkeypatch.setenv("FAKE_GPUS", names)
    monkeypatch.setenv("FAKE_LOG", str(log := Path("fake.log").absolute()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def entries(what):
        """Each is a process, a device, a start, an end and an amount."""
        lines = map(str.split, log.read_text().splitlines() if log.exists() else [])
        return [tuple(map(float, words[1:])) for words in lines if words[0] == what]

    return entries


@functools.cache
def _fake_library_folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    compiler = toolchain.find(None, cplusplus=False).command
    source = Path(__file__).with_name("fake_libcuda.c")
    words = ["-shared", "-fPIC", source, "-ldl", "-o", f"{folder}/libcuda.so.1"]
    subprocess.run([*compiler, *words], check=True)
    return folder
