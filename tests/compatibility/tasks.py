"""The tasks that the fixtures are records of. Each is made in a copy of `files`.

Records hold digests of this code, so add to it but never change what is here. A task is given no
function of ours unless that is its point, since bytecode ties a digest to one version of Python.
"""

import functools
import operator
import re
from pathlib import Path

import numpy as np

import aiotune as at
from aiotune import models

N = 64
X = np.arange(N, dtype="<f4")
SCALING = (at.out(N, np.float32), X, N)
GENERIC_CPU = {"target": "x86-64", "threads": 1}
ADD_ONE = "void add(float *x, int n) { for (int i = 0; i < n; i++) x[i] += 1; }"


def every_kind_of_knob():
    knobs = {
        "WAY": range(2),
        "WIDTH": at.pow2(1, 16),
        "STEP": at.divisors(12),
        "TILE": at.split(8, 2),
        "ORDER": at.permutation([0, 1, 2]),
        "MIXED": [None, True, 0.5, "double", [2, 8]],
        "DEPTH": at.when("WAY == 1", at.when("STEP > 1", [2, 4])),
    }
    return at.Space(knobs, where=["WIDTH * STEP <= 48", "TILE[0] <= 4"])


def c_kernels():
    scale = functools.partial(at.CKernel, Path("scale.c"), "scale", args=SCALING)
    return [
        scale(every_kind_of_knob(), name="c unchecked", workload={"n": N}, flops=N, weight=2),
        at.CKernel(
            ADD_ONE,
            "add",
            {"PAD": range(40)},
            args=(at.inout(X), np.int32(N)),
            reference=None,
            default={"PAD": 99},
            flags="-O1",
            rtol=1e-5,
            name="c inout",
        ),
        at.CKernel(
            "void twice(float *to, float *x, float by) { for (int i = 0; i < 64; i++) "
            "to[i] = by * x[i]; }",
            "twice",
            {"PAD": range(40)},
            args=(at.out([N], "float32"), X, 2.0),
            reference=operator.mul,
            flags=["-O2"],
            atol=1e-6,
            name="c reference",
        ),
        scale(
            {"WAY": [0], "PAD": range(40)},
            metrics={"micro": "time * 1e6"},
            objective="PAD - micro",
            limits=["memory < 1e9", "PAD % 5 != 0"],
            maximize=True,
            name="c scored",
        ),
    ]


def c_failures():
    options = {"args": SCALING, "default": {"WAY": 0}, "name": "c failures"}
    return [at.CKernel(Path("scale.c"), "scale", {"WAY": range(5)}, **options)]


def c_with_a_fixed_compiler():
    compiler = [str(Path("compiler.sh").absolute()), "-w"]
    args = at.inout(X), N
    return [at.CKernel(ADD_ONE, "add", {"PAD": [0, 1]}, args=args, compiler=compiler, flags="-O1")]


def c_with_functions():
    knobs = {"WAY": [0, 1], "PAD": range(40), "DEPTH": at.when(lambda WAY: WAY == 1, [2, 4])}
    return [
        at.CKernel(
            Path("scale.c"),
            "scale",
            at.Space(knobs, where=[lambda PAD, WAY: PAD != WAY, lambda **all: all["PAD"] < 39]),
            args=lambda rng: (at.out(N, np.float32), rng.random(N, np.float32), N),
            reference=lambda x, n: 2 * x,
            metrics={"total": lambda output: float(output.sum())},
            objective=lambda time, PAD: time + PAD,
            limits=[lambda total: total > 0],
            name="c functions",
        )
    ]


def builtin_callables():
    # This stands for a closure that holds aiotune's objects, on any version of Python.
    holder = functools.partial(dict)
    holder.held = (
        every_kind_of_knob(),
        at.out(N, np.float32),
        at.inout(X),
        at.Timing(repeat=2),
        at.Status.OK,
        (at.InvalidConfig, at.InputError, at.AiotuneError, at.TuningError),
        (at.Space, at.out, at.inout, at.pow2, at.divisors, at.split, at.permutation, at.when),
    )
    space = {"x": range(40), "y": [1, 2]}
    return [
        at.Objective(dict, space, objective="x * y", limits="x * y != 8", name="objective"),
        at.Objective(dict, {"x": range(40)}, noisy=True, maximize=True, name="noisy objective"),
        at.Objective(holder, {"x": range(40)}, name="objective that holds objects"),
        at.Function(
            sorted, {"reverse": [False, 0]}, args=([3, 1, 2],), reference=sorted, name="function"
        ),
    ]


def closure():
    allowed = at.Space({"x": range(40), "tile": at.split(4, 2)}, where="x % 3 != 0")
    output, refusal = at.out(4, np.float32), at.InvalidConfig

    def cost(x):
        if {"x": x, "tile": [2, 2]} not in allowed:
            raise refusal("not allowed")
        return abs(x - 20) + (output is None)

    return cost


async def distances(x):
    return {"near": abs(x - 7), "far": x}


def copy_in_steps(to, x, step):
    if step == 13:
        raise at.InvalidConfig("unlucky")
    for start in range(0, len(x), step):
        to[start : start + step] = x[start : start + step]


def python_functions():
    return [
        at.Objective(closure(), {"x": range(40)}, name="closure"),
        at.Objective(distances, {"x": range(40)}, objective=lambda near, far: near + far / 100),
        at.Function(
            copy_in_steps,
            {"step": range(1, 40)},
            args=(at.out(N, np.float32), X),
            reference=lambda x: x,
            default={"step": 1},
        ),
    ]


def built_command():
    return [
        at.Command(
            ["./program", "{level}"],
            [["cc", "-DBLOCK={block[0]}", "{flag}", "program.c", "-o", "program"]],
            {"level": range(4), "block": [[1, 2]], "flag": [None]},
            metric=r"took (?P<seconds>\d+) s",
            env={"LEVEL": "{level}"},
            files=["*.txt"],
            templates=["settings.txt.in"],
            output="answer.txt",
            expect=Path("expected.txt"),
            rtol=1e-6,
            default={"level": 1, "block": [1, 2], "flag": "-O1"},
        )
    ]


def scripts():
    script = functools.partial(at.Command, ["./cost.sh", "{level}"], space={"level": range(40)})
    return [
        script(name="wall time"),
        script(metric="json", limits="size != 9", expect="answer 42", noisy=False, name="json"),
        script(
            metric=re.compile(r'"size": (\d+)'),
            output="stdout",
            default={"level": 5},
            maximize=True,
            name="pattern",
        ),
    ]


def flaky_script():
    run = ["./flaky.sh", "{level}", "{here}"]
    return [at.Command(run, space={"level": range(3)}, metric=r"cost (\d+)", expect="answer 42")]


def slow_script():
    space = {"level": [0, 1], "pause": [0, 30]}
    options = {"env": {"PAUSE": "{pause}"}, "metric": "json", "noisy": False, "name": "slow"}
    return [
        at.Command(["./cost.sh", "{level}"], space=at.Space(space, "level <= pause"), **options)
    ]


def opencl_kernels():
    scale = functools.partial(
        at.OpenCLKernel, Path("scale.cl"), "scale", args=SCALING, device="Portable"
    )
    return [
        scale(
            {"GROUP": [16, 48]},
            global_size="n",
            local_size="GROUP",
            local_memory="4 * GROUP",
            workload={"n": N},
            default={"GROUP": 8},
            name="opencl",
        ),
        scale(
            {"GROUP": [16]},
            problem_size=[N, 1],
            local_size=["GROUP", 1],
            grid_divisors=["GROUP", 1],
            local_memory=64,
            flags="-cl-mad-enable",
            name="opencl by problem",
        ),
    ]


def cuda_kernels():
    args = *SCALING, 2.0
    scale = functools.partial(at.CudaKernel, Path("scale.cu"), "scale", args=args)
    return [
        scale(
            {"THREADS": [32, 2048]},
            problem_size=N,
            block="THREADS",
            shared_memory="4 * THREADS",
            constant_memory={"factors": X[:4]},
            default={"THREADS": 64},
            name="cuda",
        ),
        scale({"PAD": [0]}, grid=[2, 1], block=32, flags="-w", flush_l2=False, name="cuda grid"),
    ]


def replay():
    return [at.Replay("recorded.csv")]


def product():
    from tvm import te

    a, b = te.placeholder((16, 16)), te.placeholder((16, 16))
    k = te.reduce_axis((0, 16), "k")
    return [a, b, te.compute((16, 16), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="product")]


def tvm_kernel():
    return [models.TVMKernel(product(), rtol=1e-3, name="tvm kernel", **GENERIC_CPU)]


def by_hand(sch):
    _, j, _ = sch.get_loops(sch.get_sblock("product"))
    sch.split(j, sch.sample_perfect_tile(j, 2))


def tvm_kernel_by_hand():
    return [models.TVMKernel(product(), schedule=by_hand, name="tvm by hand", **GENERIC_CPU)]


class Plain(models.Template):
    def space(self, layer, cpu):
        return {"pad": [0]} if layer.kind == "dense" else None

    def compute(self, layer, config, data, weights):
        from tvm import te

        k = te.reduce_axis((0, layer.weights[0]), "k")
        return te.compute(layer.shape, lambda i, j: te.sum(data[i, k] * weights[k, j], k))


MODELS = {
    "templates": ("network.onnx", GENERIC_CPU),
    "generated": ("dense.onnx", {"templates": False, **GENERIC_CPU}),
    "own-template": ("dense.onnx", {"templates": [Plain()], **GENERIC_CPU}),
}


def layers_of(name):
    file, options = MODELS[name]
    return functools.partial(models.extract_tasks, file, **options)


def served():
    def sized(n: int):
        run, space = ["./cost.sh", "{level}"], {"level": range(n)}
        return at.Command(run, space=space, metric="json", workload={"n": n}, name="sized")

    script = functools.partial(at.Command, ["./cost.sh", "{level}"], metric="json", noisy=False)
    return [
        script(space={"level": range(1000)}, env={"PAUSE": 0.05}, name="long"),
        script(space={"level": [-1, -2]}, name="broken"),
        sized,
    ]
