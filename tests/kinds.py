"""One small task of each kind, whose knob WAY says how a candidate behaves.

Each maker takes a `suffix`, a comment in C, which stands for an edit of the task's source.
"""

import atexit
import ctypes
import enum
import faulthandler
import functools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.tasks.c import toolchain
from aiotune.tasks.device import discovery
from tests.helpers import STRAY_SECONDS, write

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
    if (WAY == 1) SPIN(20000)
    if (WAY == 3) out[i + (sizeof n * n << 33)] = 1;
    if (WAY == 4 && in[i] == 1) SPIN(20000000000)
    if (WAY == 5 && i == 0) out[n + 500] = 0;
    if (WAY == 6 && i == 0) in[0] = -1;
}
"""
_SPIN = "#define SPIN(turns) for (volatile long turn = 0; turn < turns; turn++) {}"
C = f"""#define FACTOR by
{_SPIN}
static void element(float *out, float *in, int n, float by, int i) {{{_BODY}
void scale(float *out, float *in, int n, float by) {{
    for (int i = 0; i < n; i++) element(out, in, n, by, i);
}}
"""
OPENCL = f"""#define FACTOR by
{_SPIN}
__kernel void scale(__global float *out, __global float *in, int n, float by) {{
    int i = get_global_id(0);{_BODY}"""
# NVRTC before 13.5 deletes an empty loop, even one with a volatile counter.
CUDA = f"""namespace table {{ __constant__ float factors[4]; }}
#define FACTOR table::factors[1]
#define SPIN(turns) for (long long end = clock64() + 3LL * turns; clock64() < end;) {{}}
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


def c_kernel(space, suffix="", **options):
    # The host's guard zones are shorter than a device's.
    return at.CKernel(C.replace("n + 500", "n") + suffix, "scale", space, **CHECKING | options)


def function(space, suffix="", **options):
    def scale(out, x, n, by, WAY, _edit=suffix):
        out[:] = x * by + (WAY == Way.WRONG)
        if WAY == Way.OVERRUN:
            ctypes.memset(out.ctypes.data + out.nbytes, 0, 4)
        if WAY == Way.MEDDLE:
            x[0] = -1
        _misbehave(WAY)

    return at.Function(scale, space, **CHECKING | options)


def objective(space, suffix="", **options):
    def scale(WAY, _edit=suffix):
        _misbehave(WAY)
        return float("nan") if WAY == Way.WRONG else WAY + 1

    return at.Objective(scale, space, **options)


def _misbehave(way):
    if way in (Way.SLOW, Way.HANG):
        time.sleep(0.02 if way == Way.SLOW else STRAY_SECONDS)
    if way == Way.CRASH and sys.platform == "win32":
        faulthandler._raise_exception(faulthandler._EXCEPTION_ACCESS_VIOLATION)
    if way == Way.CRASH:
        faulthandler._sigsegv()
    if way == Way.BROKEN:
        raise NameError("no such thing")


def replay(space, suffix=""):
    """The recording has a cost for FINE and SLOW, and a failure for any other way."""
    failures = {Way.WRONG: "wrong_answer", Way.CRASH: "crashed", Way.HANG: "timeout"}
    rows = [
        f"{way:d},{1 + way + len(suffix)},ok"
        if way <= Way.SLOW
        else f"{way:d},,{failures.get(way, 'build_error')}"
        for way in space["WAY"]
    ]
    return at.Replay(write("scale.csv", "\n".join(["WAY,time_ms,status", *rows])))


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


def tvm_kernel(space, suffix=""):
    """Its schedule function makes one sketch for each way: FINE, SLOW or WRONG."""
    from tvm import te

    from aiotune import models

    ways = [int(way) for way in space["WAY"]]

    def schedule(sch):
        sketches = [sch.copy() for _ in ways]
        for way, sketch in zip(ways, sketches, strict=True):
            block = sketch.get_sblock("scale")
            if way == Way.WRONG:  # It rounds to half precision on the way.
                sketch.cache_write(block, 0, "global")
                sketch.unsafe_set_dtype(block, 0, "float16")
            elif way == Way.FINE:
                sketch.vectorize(sketch.split(*sketch.get_loops(block), [None, 8])[1])
        return sketches

    x = te.placeholder((N,), name="x")
    out = te.compute((N,), lambda i: x[i] * (3.0 if suffix else 2.0), name="scale")
    return models.TVMKernel([x, out], schedule=schedule, threads=1, name="scale")


async def layer(space, suffix=""):
    """A model's dense layer. The ways are a user's template's, beside the built-in templates."""
    from aiotune import models
    from tests.models.onnx_models import save

    ways = [int(way) for way in space["WAY"]]

    class Ways(models.Template):
        def space(self, layer, cpu):
            return {"WAY": ways}

        def compute(self, layer, config, data, weights, _edit=suffix):
            from tvm import te

            if config["WAY"] == Way.BROKEN:
                raise NameError("no such thing")
            k = te.reduce_axis((int(config["WAY"] == Way.WRONG), layer.weights[0]))
            return te.compute(layer.shape, lambda i, j: te.sum(data[i, k] * weights[k, j], k))

    path = save("dense.onnx", "(float[2,8] x) => (float[2,4] y) { y = MatMul(x, w) }", w=(8, 4))
    (task,) = await models.extract_tasks(path, threads=1, templates=[Ways()])
    return task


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
    """Makes NVIDIA's real bindings load `fake_libcuda.c`. Returns a reader of the fake's log."""
    if sys.platform != "linux" or not discovery.is_installed("cuda"):
        pytest.skip("needs Linux and the cuda extra")
    monkeypatch.setenv("LD_LIBRARY_PATH", _fake_library_folder())
    monkeypatch.setenv("FAKE_GPUS", names)
    monkeypatch.setenv("FAKE_LOG", str(log := Path("fake.log").absolute()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def entries(what):
        """The calls of one kind, each as (process, device, start, end, amount)."""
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
