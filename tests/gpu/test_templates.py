"""The GPU templates. benchmarks/gpu_template_sweep.py runs hundreds of configs, and these a few."""

import itertools
import random
import re
import runpy
import subprocess

import numpy as np
import pytest

import aiotune as at
from aiotune import gpu
from aiotune.tasks.c import toolchain
from aiotune.tasks.workloads import members
from tests import kinds
from tests.helpers import ROOT

IMAGE = {"height": 9, "width": 7, "channels": 8, "filters": 8}
SHAPES = {
    gpu.matmul: [{"m": 37, "n": 76, "k": 132}, {"m": 1, "n": 4, "k": 68}],
    gpu.conv2d: [
        {"height": 11, "width": 8, "channels": 3, "filters": 21, "size": 5, "stride": 2},
        {"batch": 2, "height": 7, "width": 9, "channels": 10, "filters": 6, "groups": 2}
        | {"size": (1, 3), "stride": (2, 1), "padding": (0, 3), "dilation": 2},
    ],
    gpu.winograd: [
        {"batch": 2, "height": 13, "width": 10, "channels": 19, "filters": 35, "padding": 1},
        {"height": 3, "width": 8, "channels": 18, "filters": 6, "groups": 2},
    ],
}
CONFIGS = {
    gpu.matmul: {"BM": 32, "BN": 32, "BK": 16, "TM": 4, "TN": 4, "LANES_M": 4, "STAGES": 3}
    | {"ASYNC": 1, "A_STEP": 4, "UNROLL": 4, "VEC_A": 4, "VEC_B": 4, "SPLIT_K": 2, "GROUP_M": 8},
    gpu.conv2d: {"BM": 16, "BN": 32, "BK": 8, "TM": 2, "TN": 4, "LANES_M": 8, "STAGES": 1}
    | {"ASYNC": 0, "A_STEP": 1, "UNROLL": 8, "VEC_A": 1, "VEC_B": 1, "SPLIT_K": 1, "GROUP_M": 1},
    gpu.winograd: {"TILE": 4, "BM": 16, "BN": 16, "BK": 4, "TM": 4, "TN": 8, "STAGES": 1}
    | {"UNROLL": 2, "VEC_B": 1, "SPLIT_K": 1, "GROUP_M": 8},
}


def one_config_tasks(api):
    for template, config in CONFIGS.items():
        space = {knob: [value] for knob, value in config.items()} | {"BLOCKS_PER_SM": [1]}
        yield template(SHAPES[template], api=api, space=space)


def random_convolution(rng, *, winograd=False, largest=9):
    groups = rng.choice([1, 1, 2, 3])
    shape = {"batch": rng.randint(1, largest), "groups": groups, "padding": rng.randint(0, 2)}
    shape |= {key: groups * rng.randint(1, largest) for key in ("channels", "filters")}
    shape |= {key: rng.randint(5, 5 + largest) for key in ("height", "width")}
    most = {} if winograd else {"size": 3, "stride": 3, "dilation": 2, "padding": 3}
    return shape | {key: [rng.randint(1, top) for _ in "yx"] for key, top in most.items()}


@pytest.mark.parametrize("api", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_template_is_right_on_odd_shapes_and_resumes(api):
    if not kinds.has_device(api):
        pytest.skip("needs an NVIDIA GPU" if api == "cuda" else "needs an OpenCL device")
    options = {"strategy": "grid", "confirm": False, "records": "tuning"}
    result = at.tune_sync(one_config_tasks(api), **options)
    outcomes = [
        (t.error, task.check, task.warnings) for task in result.values() for t in task.trials
    ]
    assert outcomes == [(None, "reference", [])] * 6
    assert result["matmul", SHAPES[gpu.matmul][0]].config["SPLIT_K"] == 2
    events = []
    at.tune_sync(one_config_tasks(api), on_event=events.append, **options)
    assert not any(isinstance(event, at.TrialFinished) for event in events)


@pytest.mark.gpu
def test_the_defaults_are_right_on_a_gpu():
    if not kinds.has_device("cuda"):
        pytest.skip("needs an NVIDIA GPU")
    example = runpy.run_path(str(ROOT / "examples/gpu_resnet18.py"))
    tasks = [gpu.matmul([{"m": 2047, "n": 2048, "k": 1024}, {"m": 3, "n": 1001, "k": 5003}])]
    tasks.append(example["convolutions"](gpu.conv2d, example["LAYERS"], 8, "cuda"))
    tasks.append(example["convolutions"](gpu.winograd, example["WINOGRAD_LAYERS"], 8, "cuda"))
    count = sum(len(task.workloads) for task in tasks)
    result = at.tune_sync(tasks, trials=count, strategy="random", seed=0, confirm=False)
    assert [trial.error for task in result.values() for trial in task.trials] == [None] * count


def test_each_template_builds_for_cuda(monkeypatch, tmp_path):
    kinds.use_fake_gpus(monkeypatch)
    for task in one_config_tasks("cuda"):
        plan = members(task)[0].plan()
        builder, (config,) = plan.builder.load(), members(task)[0].space
        builder.open()
        values = members(task)[0]._bound_args(np.random.default_rng(0))
        types = [{"number": v} if type(v) is int else {"bytes": 4, "dtype": "any"} for v in values]
        built = builder.build(config, types, str(tmp_path))
        assert built["status"] == "ok", built


@pytest.mark.parametrize("template", SHAPES)
def test_a_header_states_the_threads_and_shared_memory_that_its_source_uses(template):
    """Too little dynamic shared memory would show only on a GPU, as OpenCL's is static."""
    task, rng = template(SHAPES[template]), random.Random(0)
    space, checked = members(task)[0].space, 0
    while checked < 12:
        config = {name: rng.choice([*knob]) for name, knob in space.knobs.items()}
        if config in space:
            header, checked = task.header(config), checked + 1
            threads, size = re.search(r"of (\d+) threads.* (\d+) bytes", header).groups()
            header += f"#if THREADS != {threads} || 4 * SHARED_FLOATS != {size}\n#error\n#endif\n"
            command = [*toolchain.find(None, cplusplus=False).command, "-E", "-x", "c", "-"]
            done = subprocess.run(command, input=header, capture_output=True, text=True)
            assert done.returncode == 0, (config, done.stderr)


@pytest.mark.parametrize("api", ["cuda", "opencl"])
def test_every_shape_has_a_default_in_its_space(api):
    rng = random.Random(0)
    sides = 1, 2, 30, 511, 4096
    tasks = [
        gpu.matmul(
            [dict(zip("mnk", s, strict=True)) for s in itertools.product(sides, repeat=3)], api=api
        ),
        gpu.conv2d([random_convolution(rng, largest=90) for _ in range(40)], api=api),
        gpu.winograd(
            [random_convolution(rng, winograd=True, largest=90) for _ in range(40)], api=api
        ),
    ]
    found = [member for task in tasks for member in members(task)]
    assert [member.workload for member in found if member.default not in member.space] == []
    assert {member.default["BM"] for member in found} >= {16, 64, 128}
    assert max(member.default["SPLIT_K"] for member in found) > 1


def test_a_narrowed_space_keeps_a_default_where_it_can():
    shapes = [{"m": 64, "n": 64, "k": 4096}]
    wide, narrow, apart = (
        members(gpu.matmul(shapes, space=space))[0].default
        for space in (None, {"SPLIT_K": [1]}, {"STAGES": [1]})
    )
    assert wide["SPLIT_K"] > 1 and narrow == wide | {"SPLIT_K": 1} and apart is None


def test_the_reference_is_the_sum_that_defines_a_convolution():
    rng = random.Random(0)
    for task in members(gpu.conv2d([random_convolution(rng, largest=3) for _ in range(12)])):
        shape, harness_args = task.workload, task._bound_args(np.random.default_rng(0))
        output, image, weights = harness_args[:3]
        inputs, outputs = weights.shape[2], shape["filters"] // shape["groups"]
        expected = np.zeros(output.shape)
        for y, x, i, j, f in np.ndindex(*output.shape[1:3], *weights.shape[:2], shape["filters"]):
            row = y * shape["stride"][0] + i * shape["dilation"][0] - shape["padding"][0]
            column = x * shape["stride"][1] + j * shape["dilation"][1] - shape["padding"][1]
            if 0 <= row < shape["height"] and 0 <= column < shape["width"]:
                pixel = image[:, row, column, f // outputs * inputs :][:, :inputs]
                expected[:, y, x, f] += pixel @ weights[i, j, :, f]
        np.testing.assert_allclose(task._reference(*harness_args[1:]), expected, atol=1e-5)
        assert task.flops == 2 * expected.size * weights[..., 0].size


def test_shapes_keep_their_form_unless_they_differ_in_it():
    assert gpu.conv2d([IMAGE]).workloads == [IMAGE]
    mixed = gpu.conv2d([IMAGE | {"stride": (1, 2)}, IMAGE | {"padding": np.int64(1)}])
    assert mixed.workloads == [
        IMAGE | {"stride": [1, 2], "padding": 0},
        IMAGE | {"stride": [1, 1], "padding": 1},
    ]


def test_the_example_has_all_twenty_convolutions():
    direct, winograd, dense = runpy.run_path(str(ROOT / "examples/gpu_resnet18.py"))["tasks"]
    assert [sum(m.weight for m in members(task)) for task in (direct, winograd)] == [20, 13]
    flops = sum(m.weight * m.flops for task in (direct, dense) for m in members(task))
    assert flops == pytest.approx(2 * 1.814e9, rel=1e-3)  # As torchvision gives it.


@pytest.mark.parametrize(
    ("template", "shapes", "options", "message"),
    [
        (gpu.matmul, {"m": 1, "n": 1, "k": 1}, {}, "workloads must be a list such as"),
        (gpu.matmul, [], {}, "workloads is empty"),
        (gpu.matmul, [(1, 2, 3)], {}, "workloads[0] must be a dict of m, n, k"),
        (gpu.matmul, [{"m": 1, "n": 1}], {}, "workloads[0] lacks k"),
        (gpu.matmul, [{"m": 1, "n": 1, "K": 1}], {}, "Did you mean 'k'?"),
        (gpu.matmul, [{"m": 0, "n": 1, "k": 1}], {}, "m must be a whole number of at least 1"),
        (gpu.matmul, [{"m": 2**16, "n": 2**16, "k": 1}], {}, "an array of 4,294,967,296 elements"),
        (gpu.conv2d, [IMAGE | {"stride": [1, 2, 3]}], {}, "stride must be a whole number"),
        (gpu.conv2d, [IMAGE | {"groups": 3}], {}, "groups must divide both"),
        (gpu.conv2d, [IMAGE | {"size": 8}], {}, "the filter is larger than the padded image"),
        (gpu.winograd, [IMAGE | {"stride": 2}], {}, "gpu.conv2d takes any shape"),
        (gpu.conv2d, [IMAGE], {"api": "metal"}, "api is 'cuda' or 'opencl'"),
        (gpu.conv2d, [IMAGE], {"reference": print}, "a template takes no reference="),
        (gpu.conv2d, [IMAGE], {"space": {"SPLITK": [1]}}, "Did you mean 'SPLIT_K'?"),
        (gpu.conv2d, [IMAGE], {"space": {"BK": [8, 12]}}, "BK can only take values from [8,"),
    ],
)
def test_bad_input_is_refused_with_its_cause(template, shapes, options, message):
    with pytest.raises(at.InputError, match=re.escape(message)):
        template(shapes, **options)
