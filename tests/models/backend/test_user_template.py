"""Users' templates, built into kernels and run by the C runtime."""

import ctypes
import dataclasses
import math
import runpy

import numpy as np
import pytest

from aiotune import models
from aiotune.models.backend import targets
from aiotune.models.backend.link import link_kernel, runtime_library
from aiotune.models.backend.objects import build_object
from aiotune.models.backend.tvm_import import tvm
from aiotune.models.graph import sizes
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, Layer, Step
from aiotune.models.graph.operations import COMPARISONS, OPERATIONS
from aiotune.models.graph.strides import Strided
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from aiotune.models.kernels.user_template import FLOAT_OPERATIONS, UserAlgorithm
from aiotune.models.runtime.kernel_call import KernelCall
from aiotune.models.runtime.memory import aligned
from tests.helpers import ROOT

te = tvm.te
(PANELS,) = runpy.run_path(ROOT / "examples" / "own_template.py")["templates"]


def dense(rows, depth, columns, **fields):
    inputs, shape = (Strided.packed((rows, depth)),), (rows, columns)
    fields.setdefault("output", Strided.packed(shape))
    return Layer("dense", shape, inputs, weights=(depth, columns), **fields)


def misaligned(values):
    array = aligned([values.size + 1], np.float32)[1:]
    array[:] = values.ravel()
    return array


def run(template, layer, data, weights, *extras, threads=1, folder):
    """The flat output of the template's last config, and its kernel's plan."""
    target = targets.resolve(None, threads)
    algorithms = LayerAlgorithms(layer, target.cpu, templates=[template])
    config = algorithms.estimates()[-1][1]
    assert config["algorithm"] == template.name
    kernel = build_object(algorithms, config, target.spec)
    link_kernel(kernel, ["cc"], library := folder / f"{kernel.symbol}.so")
    output = np.full(math.prod(layer.shape), 7.0)
    arrays = [*map(misaligned, (data, algorithms.pack(config, weights), *extras, output))]
    call = KernelCall(runtime_library(["cc"]), library, kernel.symbol, arrays, [], threads)
    call.run()
    call.close()
    plan = np.zeros(11, np.int64)
    function = getattr(ctypes.CDLL(str(library)), kernel.symbol)
    function(None, None, ctypes.c_void_p(plan.ctypes.data), None, *map(ctypes.c_int64, (-1, 0, 0)))
    return arrays[-1], plan[3 : 3 + plan[2]].tolist()


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_example_gets_its_epilogue_and_its_threads(threads, tmp_path):
    steps = Step(RESULT), Step(EXTRA, detail="0"), Step("add", (0, 1)), Step("tanh", (2,))
    layer = dense(12, 40, 96, extras=(Strided((12, 96), (0, 1)),), epilogue=steps)
    data, weights, bias = random(12, 40), random(40, 96) / 8, random(96)
    output, items = run(PANELS, layer, data, weights, bias, threads=threads, folder=tmp_path)
    np.testing.assert_allclose(output, np.tanh(data @ weights + bias).ravel(), atol=1e-5)
    panels = 96 // (2 * targets.resolve(None, 1).cpu.lanes)
    assert items == [panels if threads > 1 else 1]


def doubled(tensor, name):
    return te.compute(tensor.shape, lambda i, j: tensor[i, j] * 2, name)


class Staged(models.Template):
    """Doubles its input so many times, each into a buffer, before the product."""

    def __init__(self, copies, arrange):
        self.copies, self.arrange = copies, arrange

    def space(self, layer, cpu):
        return {}

    def compute(self, layer, config, data, weights):
        for number in range(self.copies):
            data = doubled(data, f"copy{number}")
        k = te.reduce_axis((0, layer.weights[0]), "k")
        return te.compute(
            layer.shape, lambda i, j: te.sum(data[i, k] * weights[k, j], k), "product"
        )

    def schedule(self, layer, config, sch):
        self.arrange(sch)


def every_nest(sch, axis=0):
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        sch.parallel(sch.get_loops(block)[axis])


def buffers_in_each_thread(sch):
    band, _ = sch.split(sch.get_loops("epilogue")[0], [None, 4])
    sch.compute_at("product", band)
    sch.compute_at("copy0", band)
    sch.parallel(band)


def parallel_beside_other_work(sch):
    sch.compute_at("copy0", sch.get_loops("product")[0])
    sch.parallel(sch.get_loops("product")[1])


@pytest.mark.parametrize(
    ("copies", "arrange", "items"),
    [
        (1, lambda sch: None, [1]),
        (1, every_nest, [300, 300, 200]),
        (1, lambda sch: every_nest(sch, axis=1), [600, 200, 300]),
        (1, lambda sch: sch.parallel(sch.get_loops("product")[0]), [1, 300, 1]),
        (8, every_nest, [300] * 7 + [1]),
        (1, buffers_in_each_thread, [50]),
        (1, parallel_beside_other_work, [1]),
    ],
)
def test_parallel_loops_become_stages(copies, arrange, items, tmp_path):
    layer = dense(300, 600, 200, output=Strided.packed((300, 200), order=(1, 0)))
    data, weights = random(300, 600), random(600, 200)
    output, planned = run(Staged(copies, arrange), layer, data, weights, threads=2, folder=tmp_path)
    np.testing.assert_allclose(output / 2**copies, (data @ weights).T.ravel(), atol=1e-3)
    assert planned == items


class Identity(models.Template):
    def space(self, layer, cpu):
        return {}

    def compute(self, layer, config, data, weights):
        return te.compute(layer.shape, lambda i, j: data[i, j], "same")

    def schedule(self, layer, config, sch):
        sch.compute_inline("same")
        sch.vectorize(sch.get_loops("epilogue")[-1])


@pytest.mark.parametrize("op", sorted(FLOAT_OPERATIONS - {"where"}))
def test_each_operation_of_an_epilogue_is_numpys(op, tmp_path):
    values = np.float32([-np.inf, -2.5, -1e-6, 0, 0.5, 3, np.inf, np.nan])
    a, b = np.meshgrid(values, values)
    operands = [a, b][: getattr(OPERATIONS[op], "nin", 2 if op == "divide" else 1)]
    steps = [Step(RESULT), Step(EXTRA, detail="0"), Step(op, tuple(range(len(operands))))]
    with np.errstate(all="ignore"):
        wanted = OPERATIONS[op](*operands)
    if op in COMPARISONS:
        steps[-1] = steps[-1]._replace(dtype="bool")
        steps += [Step(CONSTANT, detail="-inf"), Step("where", (2, 1, 3))]
        wanted = np.where(wanted, b, -np.inf)
    layer = dense(8, 8, 8, extras=(Strided.packed((8, 8)),), epilogue=tuple(steps))
    output, _ = run(Identity(), layer, a, random(8, 8), b, folder=tmp_path)
    np.testing.assert_allclose(output, wanted.ravel(), rtol=2e-6, atol=1e-30)


@pytest.mark.parametrize(
    "layer",
    [
        dense(sizes.parse("rows"), 8, 8),
        dense(4, 8, 8, weight_dtype="int8"),
        dense(4, 8, 8, output=Strided((4, 8), (16, 1))),
        dense(4, 8, 8, epilogue=(Step(RESULT), Step("cast", (0,), dtype="int32"))),
        dataclasses.replace(dense(4, 8, 8), kind="attention"),
    ],
)
def test_a_layer_that_te_cannot_express_is_not_offered(layer):
    assert UserAlgorithm.of(Identity(), layer, targets.resolve(None, 1).cpu) is None
