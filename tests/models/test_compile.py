"""`compile_model`: its options, its report, and which pipeline it takes."""

import platform
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune import models
from aiotune.models.backend.cuda_runtime import why_no_gpu
from tests.models import onnx_models
from tests.models.made_records import record
from tests.models.onnx_models import assert_matches_onnxruntime, save

pytestmark = pytest.mark.usefixtures("no_worker")

SHAPES = {"image": [2, 4, 8, 8]}
IMAGE = np.random.default_rng(0).standard_normal((2, 4, 8, 8), np.float32)


async def test_the_estimate_is_the_weighted_sum_and_what_a_call_adds():
    path, options = onnx_models.convnet(), {"input_shapes": SHAPES, "threads": 1}
    for task in (tasks := await models.extract_tasks(path, **options)):
        record(task, (task.default, 0.001))
    report = await models.compile_model(path, "m.so", records="r", check=False, **options)
    assert (report.estimated_latency, report.latency) == (pytest.approx(0.004), None)
    report = await models.compile_model(path, "m.so", records="r", **options)
    assert 0.004 <= report.estimated_latency < 0.004 + report.latency
    assert report.precision == dict.fromkeys(report.tuned, "float32")
    assert (report.tuned, report.fallback, report.sizes) == ([t.name for t in tasks], [], None)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(
    ("options", "why"),
    [({"threads": 2}, "threads=1, not"), ({"threads": 1, "target": "x86-64-v2"}, "not x86-64-v2")],
)
async def test_records_of_other_options_are_not_used_and_that_is_said(caplog, options, why):
    path = onnx_models.convnet()
    for task in await models.extract_tasks(path, input_shapes=SHAPES, threads=1):
        record(task, (task.default, 0.001))
    report = await models.compile_model(path, "m.so", records="r", input_shapes=SHAPES, **options)
    assert (report.tuned, len(report.untuned), report.estimated_latency) == ([], 4, None)
    assert caplog.text.count(why) == 4
    assert_matches_onnxruntime(path, {"image": IMAGE}, models.load("m.so")(image=IMAGE))


async def test_nodes_for_onnx_runtime_are_reported_and_refused_if_standalone():
    text = """(float[2,100] x) => (float[2,5] values, int64[2,5] places) {
        t = Tanh(x)  values, places = TopK(t, k)
    }"""
    path, feed = save("m.onnx", text, k=np.int64([5])), {"x": IMAGE.ravel()[:200].reshape(2, 100)}
    report = await models.compile_model(path, "m.so")
    assert [node.split()[0] for node in report.fallback] == ["TopK"]
    assert 0 < report.fallback_share < 1
    assert_matches_onnxruntime(path, feed, models.load("m.so")(feed))
    with pytest.raises(at.InputError, match="these operators need ONNX Runtime: TopK"):
        await models.compile_model(path, "alone.so", standalone=True)
    assert not list(Path().glob("alone*"))
    await models.compile_model(onnx_models.convnet(), "alone.so", standalone=True, threads=1)
    assert '"image" float32[batch, 4, 8, 8]' in Path("alone.h").read_text()


@pytest.mark.parametrize("operator", ["Det", "Identity"])
async def test_a_model_with_nothing_to_tune_compiles(operator):
    path = save("m.onnx", f"(float[3,3] x) => (y) {{ y = {operator}(x) }}")
    assert (await models.compile_model(path, "m.so")).error == 0


async def test_a_tied_embedding_is_held_once_at_every_size():
    text = """(int64[1,n] ids) => (float[1,n,2048] y) {
        a = Gather(table, ids)  turned = Transpose(table)  y = MatMul(a, turned)
    }"""
    path = save("m.onnx", text, table=(2048, 256))
    report = await models.compile_model(path, "m.so", threads=1)
    assert report.error < 1e-5
    assert report.path.stat().st_size < 1.2 * path.stat().st_size


def volume_network():
    text = "(float[1,2,4,4,4] x) => (float[1,2,4,4,4] y) { y = ConvTranspose<group=2>(x, w) }"
    return save("m.onnx", text, w=(2, 1, 1, 1, 1))


async def test_heavy_operators_that_fit_no_template_keep_their_generated_spaces(
    monkeypatch, caplog
):
    path = volume_network()
    tasks = await models.extract_tasks(path, threads=1)
    assert (await models.compile_model(path, "m.so", threads=1)).fallback
    for task in tasks:
        space = task.search_space()()
        record(task, (space.to_config(space.sample(1, random.Random(0))[0]), 0.001))
    report = await models.compile_model(path, "m.so", records="r", threads=1)
    assert (report.fallback, report.untuned, report.error < 1e-5) == ([], {}, True)

    from aiotune.models.tvm.vm import LoadedModule

    run = LoadedModule.run
    monkeypatch.setattr(LoadedModule, "run", lambda *given: [-y for y in run(*given)])
    report = await models.compile_model(path, "m.so", records="r", threads=1)
    assert (len(report.fallback), report.error) == (1, 0)
    assert "Its heavy operators will run in ONNX Runtime" in caplog.text


async def test_a_path_that_is_compiled_again_loads_the_new_code_and_layout_can_change():
    first = save("a.onnx", "(float[2,4,8,8] image) => (float[2,4,8,8] y) { y = Neg(image) }")
    await models.compile_model(first, "m.so")
    old = models.load("m.so")
    options = {"input_shapes": SHAPES, "layout": "NHWC", "templates": False}
    await models.compile_model(onnx_models.convnet(), "m.so", **options)
    with ThreadPoolExecutor(1) as caller:  # A thread that has called TVM must be able to end.
        outputs = caller.submit(models.load("m.so"), image=IMAGE).result()
    assert_matches_onnxruntime("convnet.onnx", {"image": IMAGE}, outputs)
    assert_matches_onnxruntime(first, {"image": IMAGE}, old(image=IMAGE))


async def test_cuda_code_is_generated_without_a_gpu():
    options = {"input_shapes": SHAPES, "target": "cuda -arch=sm_80"}
    report = await models.compile_model(onnx_models.convnet(), "m.so", **options)
    library = Path("m.so").read_bytes()
    has_source, has_binary = b"__global__" in library, b".nv.info" in library
    assert has_source != has_binary == (b'"gpu_binary": "sm_80"' in library)
    assert (report.error is None) == bool(why_no_gpu("sm_80"))


@pytest.mark.gpu
async def test_a_model_tunes_and_runs_on_a_gpu():
    if why_not := why_no_gpu():
        pytest.skip(why_not)
    path, options = onnx_models.convnet(), {"input_shapes": SHAPES, "target": "cuda"}
    await at.tune(await models.extract_tasks(path, **options), trials=16, records="r")
    assert (await models.compile_model(path, "m.so", records="r", **options)).untuned == {}
    assert_matches_onnxruntime(path, {"image": IMAGE}, models.load("m.so")(image=IMAGE))


async def test_a_torch_export_program_is_checked_against_pytorch():
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU()).eval()
    x = torch.randn(4, 16)
    report = await models.compile_model(torch.export.export(net, (x,)), "m.so")
    assert (report.checked_against, report.error < 1e-5) == ("PyTorch", True)
    (y,) = models.load("m.so")(input=x.numpy())
    assert np.allclose(y, net(x).detach().numpy(), atol=1e-5)
