"""`precision="int8"`, as users meet it. Errors are judged by ONNX Runtime, on unseen inputs."""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import aiotune as at
from aiotune import models
from aiotune.models.tuning import end_to_end_selection
from aiotune.models.tuning.precision import search, site_times
from aiotune.records import log
from aiotune.records.trade_off import read_trade_offs
from tests.cli.commands import command
from tests.models.made_records import configs_of, record
from tests.models.onnx_models import assert_matches_onnxruntime, save
from tests.models.small_transformers import small_encoder

pytestmark = pytest.mark.usefixtures("no_worker")


@pytest.fixture(autouse=True)
def int8_is_faster(monkeypatch):
    """Stands in for the clock, so that what is chosen does not depend on the machine's load."""

    def seconds(call):
        layer = call.layer
        return 1e-3 * bool(layer.weights) / (4 if layer.weight_dtype == "int8" else 1)

    def profile(builds, workload):
        return [[*map(seconds, build.lowered.calls)] for build in builds]

    monkeypatch.setattr(search, "profile_calls", profile)
    monkeypatch.setattr(search, "race", lambda entries, workload: 1)


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def feeds(shape, count=8, first=0):
    return [{"x": normal(shape, first + seed)} for seed in range(count)]


def unseen_error(path, given):
    session, model = onnxruntime.InferenceSession(str(path)), models.load("m.so")
    wanted = np.concatenate([session.run(None, feed)[0].ravel() for feed in given])
    got = np.concatenate([model(feed)[0].ravel() for feed in given])
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def with_fragile_layer():
    """The middle layer makes pairs of large, close values, and only their differences count."""
    text = """(float[8,32] x) => (float[8,32] y) {
        a = MatMul(x, first)  b = Tanh(a)  c = MatMul(b, pairs)
        d, e = Split<axis=1>(c)  f = Sub(d, e)  y = MatMul(f, last)
    }"""
    common = normal((32, 32), 1) * 30
    pairs = np.hstack([common + normal((32, 32), 2), common])
    return save("m.onnx", text, first=(32, 32), pairs=pairs, last=(32, 32))


def three_convolutions():
    text = """(float[1,16,6,6] x) => (float[1,16,6,6] y) {
        a = Conv<pads=[1,1,1,1]>(x, first)  b = Relu(a)  c = Conv(b, pairs)
        d, e = Split<axis=1>(c)  f = Sub(d, e)  y = Conv(f, last)
    }"""
    common = normal((16, 16, 1, 1), 1) * 100
    pairs = np.vstack([common + normal(common.shape, 2), common])
    return save("m.onnx", text, first=(16, 16, 3, 3), pairs=pairs, last=(16, 16, 1, 1))


OPTIONS = {"samples": feeds((8, 32)), "precision": "int8", "threads": 1}
UNSEEN = feeds((8, 32), first=100)


@pytest.mark.parametrize(
    ("limit", "precisions"),
    [(0.05, "int8 float32 int8"), (2.0, "int8 int8 int8"), (1e-4, "float32 float32 float32")],
)
async def test_the_limit_decides_which_layers_are_quantised(limit, precisions):
    path = with_fragile_layer()
    report = await models.compile_model(path, "m.so", max_error=limit, **OPTIONS)
    trade_off, error = report.trade_off, unseen_error(path, UNSEEN)
    assert [layer.precision for layer in trade_off.layers] == precisions.split()
    assert set(report.precision.values()) == {"float32", *precisions.split()}
    assert error <= limit and trade_off.error == pytest.approx(error, rel=0.3, abs=1e-4)
    first, fragile, last = (layer.error_added for layer in trade_off.layers)
    assert fragile > 0.1 > 0.03 > max(first, last) > 0.001
    assert trade_off.latency == pytest.approx(0.003 - 0.00075 * precisions.count("int8"))


async def test_a_mix_that_fails_on_the_written_library_is_backed_off(monkeypatch):
    measure = search.PrecisionSearch._measure_offers

    def too_hopeful(self):
        return [type(o)(o.group, o.mode, o.seconds_saved, o.errors / 100) for o in measure(self)]

    monkeypatch.setattr(search.PrecisionSearch, "_measure_offers", too_hopeful)
    report = await models.compile_model(path := with_fragile_layer(), "m.so", **OPTIONS)
    assert max(mix.error for mix in report.trade_off.mixes if mix.is_measured) > 0.1
    assert report.trade_off.int8_layers == 2 and unseen_error(path, UNSEEN) <= 0.05


async def test_a_mix_that_loses_the_race_is_not_written(monkeypatch):
    monkeypatch.setattr(search, "race", lambda entries, workload: 0)
    report = await models.compile_model(path := with_fragile_layer(), "m.so", **OPTIONS)
    assert set(report.precision.values()) == {"float32"} and unseen_error(path, UNSEEN) < 1e-4


async def test_both_precisions_are_tasks_and_a_layer_keeps_its_config_in_any_mix(caplog):
    path, options = three_convolutions(), OPTIONS | {"samples": feeds((1, 16, 6, 6))}
    plain = await models.extract_tasks(path, threads=1)
    tasks = await models.extract_tasks(path, **options)
    assert {task.kernel.key for task in plain} < {task.kernel.key for task in tasks}
    assert sum(task.kernel.precision == "int8" for task in tasks) == 3
    for task in tasks:
        config = next((c for c in configs_of(task) if c != task.default), task.default)
        record(task, (config, 0.001))
        if task.kernel.precision == "int8" and task.name.startswith("conv3x3"):
            tuned_name, tuned = task.name, config
    report = await models.compile_model(path, "m.so", records="r", **options)
    (name,) = (name for name in report.configs if name.startswith("conv3x3"))
    assert name != tuned_name and report.precision[name] == "int8" and name in report.tuned
    assert report.configs[name] == tuned
    assert unseen_error(path, feeds((1, 16, 6, 6), first=100)) <= 0.05
    assert read_trade_offs(Path("r"), pytest.fail) == {"m": report.trade_off}
    assert len(list(log.read(Path("r"), pytest.fail))) == len(tasks)


async def test_masked_positions_count_for_nothing_with_skip_padding():
    def batch(seed, filler):
        rng = np.random.default_rng(seed)
        mask = (np.arange(12) < rng.integers(2, 12, (3, 1))).astype(np.int64)
        ids = np.where(mask, rng.integers(2, 50, mask.shape), filler)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}

    path, outputs, unseen = small_encoder("m.onnx", 50), [], batch(100, 0)
    for filler in 0, 1:
        options = OPTIONS | {"samples": [batch(seed, filler) for seed in range(6)]}
        options["input_shapes"] = dict.fromkeys(unseen, (3, 12))
        report = await models.compile_model(path, "m.so", skip_padding=True, **options)
        outputs.append((report.trade_off.error, models.load("m.so")(unseen)[0].tolist()))
    assert outputs[0] == outputs[1] and report.trade_off.int8_layers == 4
    (wanted,) = onnxruntime.InferenceSession(str(path)).run(None, unseen)
    wanted *= unseen["attention_mask"][..., None]
    assert np.linalg.norm(outputs[0][1] - wanted) <= 0.05 * np.linalg.norm(wanted)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("aarch64-linux-gnu-gcc"),
    reason="needs a cross-compiler",
)
async def test_for_another_cpu_the_records_give_the_times_and_this_one_the_errors():
    path, options = with_fragile_layer(), OPTIONS | {"target": "neoverse-n1"}
    for task in await models.extract_tasks(path, **options):
        is_slow = task.kernel.family == "dense" and task.kernel.precision == "float32"
        record(task, (task.default, 1e-3 if is_slow else 1e-6))
    linker = "aarch64-linux-gnu-gcc"
    report = await models.compile_model(path, "m.so", records="r", compiler=linker, **options)
    trade_off = report.trade_off
    assert [layer.precision for layer in trade_off.layers] == ["int8", "float32", "int8"]
    assert not trade_off.is_timed and 0.001 < trade_off.error < 0.05
    assert trade_off.latency == pytest.approx(1e-3, rel=0.05)


def test_the_command_times_the_layers_and_shows_the_trade(monkeypatch):
    monkeypatch.setattr(search, "profile_calls", site_times.profile_calls)
    monkeypatch.setattr(search, "race", end_to_end_selection.race)
    Path("samples").mkdir()
    for number, feed in enumerate(OPTIONS["samples"]):
        np.savez(f"samples/{number}.npz", **feed)
    path = with_fragile_layer()
    words = "compile", path, "-o", "m.so", "--samples", "samples", "--precision", "int8"
    done = command(*words, "--threads", 1)
    assert done.returncode == 0 and "int8 saves  and adds error" in done.stdout
    assert "dense 32>64 c" in done.stdout and unseen_error(path, UNSEEN) <= 0.05
    trade_off = json.loads(command(*words, "--threads", 1, "--json").stdout)["trade_off"]
    assert trade_off["is_timed"] and trade_off["layers"][1]["precision"] == "float32"


async def test_a_model_with_nothing_to_quantise_stays_as_it_is():
    path = save("m.onnx", "(float[8,32] x) => (float[8,32] y) { y = Tanh(x) }")
    report = await models.compile_model(path, "m.so", **OPTIONS)
    assert (report.trade_off.layers, report.trade_off.error) == ([], 0)
    assert_matches_onnxruntime(path, UNSEEN[0], models.load("m.so")(UNSEEN[0]))


def spoilt(value):
    samples = feeds((8, 32))
    samples[5]["x"][2, 7] = value
    return samples


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (None, "int8 needs samples of real inputs.*--samples"),
        (feeds((8, 32), 3), "at least 4 different samples, and 3 are too few.*--samples"),
        (feeds((8, 32), 1) * 9, "at least 4 different samples, and 1 is too few"),
        (spoilt(np.nan), r"samples\[5\] has NaN in the input 'x', at \[2, 7\]"),
        (spoilt(-np.inf), r"samples\[5\] has infinity in the input 'x'"),
    ],
    ids=["none", "few", "copies", "nan", "infinity"],
)
async def test_unfit_samples_are_refused_before_any_tuning(samples, message):
    with pytest.raises(at.InputError, match=message):
        await models.extract_tasks(with_fragile_layer(), **OPTIONS | {"samples": samples})
