"""Runs kernels between guard pages, with no runtime, and compares them with NumPy."""

import ctypes
import functools
import mmap
import platform
import random
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from aiotune.models.backend import targets
from aiotune.models.backend.host_support import unsupported_reason
from aiotune.models.backend.objects import build_object
from aiotune.models.graph.lowering import lower
from aiotune.models.graph.nodes import Graph, Node
from aiotune.models.graph.sizes import evaluate
from aiotune.models.kernels import reference
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from aiotune.models.kernels.random_arrays import make_arrays
from tests.models.guard_pages import forbid

_OTHERS = ["haswell", "x86-64-v2"] if platform.machine() in ("x86_64", "AMD64") else []
CPUS = [None, *(cpu for cpu in _OTHERS if not unsupported_reason({"kind": "llvm", "mcpu": cpu}))]


def given(name, *shape, dtype="float32"):
    return Node("input", [], shape, name, dtype)


def graph_of(*outputs):
    graph = Graph({}, {f"y{at}": node for at, node in enumerate(outputs)})
    graph.inputs = {node.detail: node for node in graph.nodes() if node.op == "input"}
    return graph


def guarded(array, at_end):
    """A copy that touches a page which may not be read, at its end or at its start."""
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (0, pages + mmap.PAGESIZE):
        place = ctypes.c_void_p(whole.ctypes.data + guard)
        forbid(place, mmap.PAGESIZE)
    start = mmap.PAGESIZE + (pages - array.nbytes if at_end else 0)
    copy = whole[start : start + array.nbytes].view(array.dtype)
    copy[:] = array.ravel()
    return copy


@functools.cache
def _load(kernel):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "kernel.so")
        subprocess.run(["cc", "-shared", kernel.path, "-lm", "-o", path], check=True)
        function = ctypes.CDLL(str(path))[kernel.symbol]
    function.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 3
    return function


def run_kernel(kernel, arrays, sizes, rng):
    """Run each stage in ranges of random lengths and order. Returns the fault record."""
    function, plan = _load(kernel), np.zeros(11, np.int64)
    pointers = np.array([0 if array is None else array.ctypes.data for array in arrays], np.uint64)
    sizes = np.array(sizes, np.int64)
    function(None, sizes.ctypes.data, plan.ctypes.data, None, -1, 0, 0)
    shared, scratch = (guarded(np.full(size, 0xFF, np.uint8), True) for size in plan[:2])
    for stage, items in enumerate(plan[3 : 3 + plan[2]]):
        cuts = sorted({0, items, *(rng.randint(0, items) for _ in range(3))})
        for at in rng.sample(range(len(cuts) - 1), len(cuts) - 1):
            scratch[:64], scratch[64:] = 0, 0xFF
            memory = (array.ctypes.data for array in (pointers, sizes, shared, scratch))
            function(*memory, stage, cuts[at], cuts[at + 1])
            if scratch[:8].any():
                return scratch[:24].view(np.int64).tolist()
    return None


def run_layer(algorithms, config, spec, sizes, arrays, weights, rng):
    """The flat output, or else the fault record. `arrays` are the inputs and the extras."""
    layer, at_end = algorithms.layer, rng.random() < 0.7
    output = layer.at(sizes).output
    arrays = [*arrays, np.full(output.span, 77, output.dtype)]
    if weights is not None:
        arrays.insert(len(layer.inputs), algorithms.pack(config, weights))
    arrays = [None if array is None else guarded(array, at_end) for array in arrays]
    values = [sizes[name] for name in layer.symbols]
    return run_kernel(build_object(algorithms, config, spec), arrays, values, rng) or arrays[-1]


def check_layer(algorithms, config, spec, sizes, rng):
    layer = algorithms.layer.at(sizes)
    if 0 in layer.output.shape:
        return
    arrays, weights = make_arrays(layer, np.random.default_rng(rng.randrange(1000)))
    wanted = reference.compute(layer, arrays, weights)
    got = run_layer(algorithms, config, spec, sizes, arrays, weights, rng)
    assert got.dtype == wanted.dtype
    if bounds := reference.bounds_at_ties(layer, arrays, weights):
        wanted = np.clip(got, *bounds)
    if wanted.dtype.kind == "f":
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, 1e-3, 3e-5 * scale, err_msg=f"{layer} {config}")
    else:
        np.testing.assert_array_equal(got, wanted, err_msg=f"{layer} {config}")


def check_kernels(graph, seed, size_choices=({},), algorithms=None):
    """Check each layer at all the sizes, with a CPU, threads and a config that the seed picks.

    Each of the named `algorithms` that fits is checked, or else one at random.
    """
    rng = random.Random(seed)
    target = targets.resolve(CPUS[seed % len(CPUS)], rng.choice([1, 2, 3]))
    program = lower(graph, target.cpu)
    for call in program.calls:
        choices = [
            {name: evaluate(size, values) for name, size in call.sizes.items()}
            for values in size_choices
        ]
        usable = [sizes for sizes in choices if 0 not in call.layer.at(sizes).shape]
        found = LayerAlgorithms(call.layer, target.cpu, sizes=rng.choice(usable))
        named = [name for name in algorithms or () if name in found.algorithms]
        for name in named or [rng.choice(list(found.algorithms))]:
            config = rng.choice([c for _, c in found.estimates() if c["algorithm"] == name])
            for sizes in choices:
                check_layer(found, config, target.spec, sizes, rng)
    return program
