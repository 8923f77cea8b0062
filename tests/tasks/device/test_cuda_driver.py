"""NVIDIA's real bindings over the fake driver, which holds them to the documented rules."""

import json
from importlib import metadata

import numpy as np
import pytest

import aiotune as at
from aiotune.tasks.device import discovery
from tests import kinds
from tests.helpers import aiotune, statuses, tune_one
from tests.kinds import Way

QUICK = {"confirm": False, "strategy": "grid", "workers": 1}
EXCLUSIVE, PROHIBITED = "3", "2"


def cuda_major():
    return int(metadata.version("cuda-bindings").partition(".")[0])


def test_gpus_on_one_bus_have_a_lock_each(monkeypatch):
    kinds.use_fake_gpus(monkeypatch, "Fake A1,Fake A1,Fake A1,Fake A1")
    assert len({device.location for device in discovery.all_devices("cuda")}) == 4


async def test_each_workload_has_its_own_launch_and_winner(monkeypatch):
    entries = kinds.use_fake_gpus(monkeypatch, "Fake H:90")
    task = kinds.cuda(
        {"WAY": [Way.FINE, Way.WRONG], "B": [32, 128]},
        workloads=[{"n": 100}, {"n": 1000}],
        problem_size="n",
        block="B",
        args=lambda rng, n: (at.out(n, "f4"), np.arange(n, dtype="f4"), n, 2),
        flags="-O3 -arch=native",
    )
    result = await at.tune(task, records="r", **QUICK)
    best = at.Best.load("r", device="Fake H")
    assert [best.get("scale", {"n": n}) for n in (100, 1000)] == [{"WAY": 0, "B": 128}] * 2
    costs = {
        member.workload["n"]: sorted(trial.cost or 0 for trial in member.trials)
        for member in result.values()
    }
    assert costs == {100: [0, 0, 0.001, 0.004], 1000: [0, 0, 0.008, 0.032]}  # 1 ms for a block.
    assert {entry[4] for entry in entries("binary")} == {90}


async def test_ptx_goes_only_to_a_driver_that_can_read_it(monkeypatch):
    entries = kinds.use_fake_gpus(monkeypatch, "Fake H:90")
    monkeypatch.setenv("FAKE_VERSION", "14000")
    result = await tune_one(kinds.cuda({"WAY": [0]}, flags="-arch=sm_80"), **QUICK)
    assert result.config == {"WAY": 0} and {entry[4] for entry in entries("ptx")} == {80}
    monkeypatch.setenv("FAKE_VERSION", f"{cuda_major()}000")
    (device,) = discovery.all_devices("cuda")
    assert device.reads_ptx == device.driver.endswith(f"NVRTC {cuda_major()}.0")
    if not device.reads_ptx:
        with pytest.raises(at.InputError, match="only as PTX"):
            await tune_one(kinds.cuda({"WAY": [0]}, flags="-arch=sm_80"), **QUICK)


async def test_a_gpu_in_exclusive_mode_never_has_two_of_an_engines_contexts(monkeypatch):
    entries = kinds.use_fake_gpus(monkeypatch)
    monkeypatch.setenv("FAKE_MODE", EXCLUSIVE)
    ways = {"WAY": [Way.FINE, Way.SLOW, Way.CRASH]}
    async with at.Engine(
        workers=1
    ) as engine:  # A race on a shared engine asks for a second worker.
        runs = [engine.start(kinds.cuda(ways, name=name), strategy="grid") for name in "ab"]
        for run in runs:
            (result,) = (await run.result()).values()
            assert statuses(result, "WAY") == {0: "ok", 1: "ok", 3: "crashed"}
            assert result.config == {"WAY": 0} and result.interval is not None
        assert len(entries("context")) > 2 and not entries("refused")
        await engine.start(kinds.cuda({"WAY": [0]}), strategy="grid", confirm=False).result()
        with pytest.raises(at.InputError, match="exclusive mode, and another process is using it"):
            await tune_one(kinds.cuda({"WAY": [0]}, name="other"), **QUICK)


def test_a_gpu_that_cannot_be_used_is_refused_with_the_remedy(monkeypatch):
    kinds.use_fake_gpus(monkeypatch, "Fake V100:70,Fake K80:37")
    volta, kepler = (device.unsupported_reason for device in discovery.all_devices("cuda"))
    assert kepler.endswith("no longer compiles for compute capability 3.7")
    assert volta is None if cuda_major() == 12 else "cuda-bindings==12.*" in volta
    monkeypatch.setenv("FAKE_MODE", PROHIBITED)
    with pytest.raises(at.InputError, match="compute mode prohibits"):
        kinds.cuda({"WAY": [0]}).plan()


def test_doctor_tells_the_truth_of_each_gpu(monkeypatch):
    kinds.use_fake_gpus(monkeypatch, "Fake P4:35,Fake H:90")
    monkeypatch.setenv("FAKE_MODE", EXCLUSIVE)
    findings = json.loads(aiotune("doctor", "--json").stdout)
    old, new, headers = (finding for finding in findings if finding["name"].startswith("CUDA"))
    assert not old["ok"] and "cannot tune kernels: NVRTC" in old["detail"]
    assert new["ok"] and "exclusive mode" in new["detail"]
    from tests.tasks.device.test_cuda_compiler import has_all_headers  # It skips without NVRTC.

    assert headers["ok"] == has_all_headers()
    assert headers["ok"] or ("mma.h" in headers["detail"] and "aiotune[cuda]" in headers["fix"])
