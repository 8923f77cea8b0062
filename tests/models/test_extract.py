"""A model's tasks: their names, weights and sizes, and what is said of a bad model."""

import asyncio
import contextlib
import platform
import signal
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import aiotune as at
from aiotune import models
from tests.helpers import WINDOWS, write
from tests.models import onnx_models
from tests.models.onnx_models import save

SHAPES = {"image": [2, 4, 8, 8]}
in_process = pytest.mark.usefixtures("no_worker")


@in_process
async def test_tasks_are_deduplicated_weighted_and_named():
    conv, *others = await models.extract_tasks(onnx_models.convnet(), input_shapes=SHAPES)
    assert (conv.name, conv.weight) == ("conv3x3_relu 2x8x8x4>2x8x8x4", 1)
    assert conv.flops == 2 * 4 * 8 * 8 * (2 * 4 * 3 * 3 + 1)
    assert conv.workload["tensors"][1] == "float32[3,3,4,4]"
    assert conv.workload.keys() == {"tensors", "target", "threads"}
    assert [task.name.split()[0] for task in others] == ["conv3x3_relu", "dense_add", "copy"]
    tasks = await models.extract_tasks("convnet.onnx", input_shapes=SHAPES, templates=False)
    named = [(task.name, task.weight) for task in tasks]
    assert named == [("conv2d_relu 2x4x8x8>2x4x8x8", 2), ("matmul_add 2x256>2x5", 1)]


def two_equal_layers():
    text = "(float[1,n,64] x) => (float[1,n,64] y) { h = MatMul(x, w1)  y = MatMul(h, w2) }"
    return save("m.onnx", text, w1=(64, 64), w2=(64, 64))


@in_process
async def test_an_open_layer_is_a_task_at_each_cluster_of_the_samples_sizes(caplog):
    lengths = [19, 20, 20, 21] * 10 + [390, 400, 410]
    samples = ({"x": np.zeros((1, n, 64), np.float32)} for n in lengths)
    tasks = await models.extract_tasks(two_equal_layers(), samples=samples)
    assert [task.name for task in tasks] == ["dense 400x64>400x64", "dense 20x64>20x64"]
    assert [task.weight for task in tasks] == pytest.approx([2 * 3 / 43, 2 * 40 / 43], rel=0.01)
    assert tasks[0].model_sizes == "n 19 to 410 (in 43 samples)"
    assert caplog.text == ""


@in_process
async def test_without_samples_the_sizes_that_were_assumed_are_stated(caplog):
    tasks = await models.extract_tasks(two_equal_layers())
    assert [task.name for task in tasks] == ["dense 128x64>128x64", "dense 32x64>32x64"]
    assert "The tasks are for n 32 and 128 (assumed)" in caplog.text


def without_its_weights():
    model = onnx.load(onnx_models.convnet())
    onnx.save(model, "bad.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    Path("w.bin").unlink()


def cut_short():
    Path("bad.onnx").write_bytes(onnx_models.convnet().read_bytes()[:3000])


@in_process
@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: write("bad.onnx", "just some text"), {}, "not an ONNX model"),
        (cut_short, {}, "cut short"),
        (without_its_weights, {"input_shapes": SHAPES}, r"external weights are missing.*w\.bin"),
        (
            lambda: save("bad.onnx", "(float[3,3] x) => (float y) { y = Det(x) }"),
            {},
            "nothing to tune.*It can be compiled as it is",
        ),
        (
            lambda: onnx_models.convnet("bad.onnx"),
            {"templates": False},
            r'image \[batch,4,8,8\].*--input-shapes "image:\[1,4,8,8\]"',
        ),
        (
            lambda: onnx_models.convnet("bad.onnx"),
            {"input_shapes": {"images": [1]}},
            "no input 'images'. Did you mean 'image'",
        ),
        (
            lambda: onnx_models.convnet("bad.onnx"),
            {"input_shapes": {"image": [1, 3, 8, 8]}},
            "does not fit its input 'image'",
        ),
        (
            lambda: save("bad.onnx", "(double[3] x) => (double[3] y) { y = Unheard(x) }"),
            {},
            "ONNX Runtime cannot run it either.*Unheard",
        ),
        (lambda: write("bad.onnx", ""), {"target": "skylak"}, "Did you mean 'skylake'"),
        (lambda: None, {}, "does not exist"),
    ],
)
async def test_bad_models_are_explained(make, options, message):
    make()
    with pytest.raises(at.InputError, match=message):
        await models.extract_tasks("bad.onnx", **options)


@in_process
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "precision is one of float32, int8, not 'int4'"),
        ({"precision": "int8"}, "int8 needs samples.*--samples DIR"),
        ({"max_error": 0.1}, "give --precision int8 too"),
        ({"max_error": -1, "precision": "int8"}, "max_error"),
        ({"skip_padding": "yes"}, "skip_padding is True or False"),
        ({"standalone": True, "templates": False}, "standalone needs aiotune's templates"),
        ({"samples": [{"image": np.zeros(3, "f4")}]}, r"samples\[0\] does not fit.*'image'"),
    ],
)
async def test_bad_options_are_explained(options, message):
    with pytest.raises(at.InputError, match=message):
        await models.extract_tasks(onnx_models.convnet(), **options)


def is_worker(process):
    with contextlib.suppress(psutil.Error, OSError):  # It may be starting or ending.
        command = " ".join(process.cmdline())
        return "process.worker_main" in command and "process.supervisor" not in command


async def test_when_the_compiler_crashes_or_stalls_the_host_says_so_and_lives(temporary_folder):
    path = onnx_models.convnet()
    with pytest.raises(
        at.AiotuneError, match=r"The compiler was stopped after 0\.2 s of extracting"
    ):
        await models.extract_tasks(path, timeout=0.2)
    extraction = asyncio.create_task(models.extract_tasks(path))
    while not (workers := [*filter(is_worker, psutil.Process().children(recursive=True))]):
        await asyncio.sleep(0.01)
    workers[0].send_signal(signal.SIGTERM if WINDOWS else signal.SIGSEGV)
    cause = "" if WINDOWS else "SIGSEGV"
    with pytest.raises(at.AiotuneError, match=f"The compiler crashed while extracting.*{cause}"):
        await extraction
    assert list(temporary_folder.glob("aiotune-run-*")) == []


@in_process
async def test_a_chain_of_thousands_of_operators_extracts():
    tasks = await models.extract_tasks(onnx_models.chain("deep.onnx", 3000))
    assert sum(task.weight * task.flops for task in tasks) >= 3000 * 16


@in_process
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names another architecture")
async def test_another_architecture_can_be_listed_but_not_tuned_here():
    path = onnx_models.convnet()
    tasks = await models.extract_tasks(path, input_shapes=SHAPES, target="neoverse-n1")
    with pytest.raises(at.InputError, match="Cannot tune for neoverse-n1 here: this machine is"):
        await at.tune(tasks, trials=1)
