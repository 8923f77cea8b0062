"""What holds for every kind of task. A new kind needs a maker in tests/kinds.py, and a row here."""

import importlib.util
import inspect
import pickle
import re
from pathlib import Path

import cloudpickle
import pytest

import aiotune as at
from aiotune import models
from tests import kinds
from tests.helpers import SEGFAULT, statuses, trial_at, tune_one
from tests.kinds import Way

_WRONG = {Way.WRONG: ("wrong_answer", "is wrong")}
_RUNNING = _WRONG | {
    Way.HANG: ("timeout", "the limit set by run_timeout"),
    Way.CRASH: ("crashed", SEGFAULT),
    Way.BROKEN: ("build_error", "(?s)error.*no such thing"),
}
_WITH_ARRAYS = _RUNNING | {
    Way.OVERRUN: ("wrong_answer", r"wrote past the end of args\[0\]"),
    Way.MEDDLE: ("wrong_answer", r"changed args\[1\], which is an input"),
}
_CUDA = _WITH_ARRAYS | {Way.CRASH: ("crashed", "ILLEGAL_ADDRESS")}
_NO_SOURCE_LINE = {Way.BROKEN: ("build_error", "error")}
_RAISES = {Way.BROKEN: ("run_error", "no such thing")}

KINDS = {
    "c": ("CKernel", kinds.c_kernel, _WITH_ARRAYS | _NO_SOURCE_LINE),
    "function": ("Function", kinds.function, _WITH_ARRAYS | _RAISES),
    "command": ("Command", kinds.command, _RUNNING),
    "opencl": ("OpenCLKernel", kinds.opencl, _WITH_ARRAYS | _NO_SOURCE_LINE),
    "cuda on a fake driver": ("CudaKernel", kinds.cuda, _CUDA),
    "cuda": ("CudaKernel", kinds.cuda, _CUDA),
    "objective": (
        "Objective",
        kinds.objective,
        _RUNNING | _RAISES | {Way.WRONG: ("run_error", "not a finite number")},
    ),
    "replay": ("Replay", kinds.replay, {way: (fault[0], "") for way, fault in _RUNNING.items()}),
    "tvm": ("TVMKernel", kinds.tvm_kernel, _WRONG),
    "layer": ("LayerTask", kinds.layer, _WRONG | {Way.BROKEN: ("build_error", "no such thing")}),
}
"""Each kind's class, its maker, and for each fault that it can have, a status and an error."""
CHECKED_BY_DEFAULT = ["c", "function", "command", "opencl", "cuda on a fake driver", "cuda"]


def marked(names):
    return [pytest.param(name, marks=pytest.mark.gpu) if name == "cuda" else name for name in names]


"""The kinds whose outputs can be checked against those of their default config."""


@pytest.fixture
def make(kind, monkeypatch):
    if kind == "opencl":
        kinds.require_pocl()
    elif kind == "cuda on a fake driver":
        kinds.use_fake_gpus(monkeypatch)
    elif kind == "cuda" and not kinds.has_device("cuda"):
        pytest.skip("needs an NVIDIA GPU")
    elif kind in ("tvm", "layer") and importlib.util.find_spec("tvm") is None:
        pytest.skip("needs the models extra")
    class_name, maker, _ = KINDS[kind]

    async def make(ways, suffix="", **options):
        task = maker({"WAY": ways}, suffix, **options)
        task = await task if inspect.isawaitable(task) else task
        assert type(task).__name__ == class_name
        return task

    return make


def copy_of(task):
    return pickle.loads(cloudpickle.dumps(task))


def test_every_public_kind_of_task_is_listed():
    public = [getattr(package, name) for package in (at, models) for name in package.__all__]
    classes = {item for item in public if isinstance(item, type) and issubclass(item, at.Task)}
    listed = {class_name for class_name, _, _ in KINDS.values()}
    assert {cls.__name__ for cls in classes - {at.Task}} == listed - {"LayerTask"}


@pytest.mark.parametrize("kind", marked(KINDS))
async def test_it_is_recorded_and_served_and_measured_again_only_after_an_edit(kind, make):
    task = await make([Way.FINE, Way.SLOW])
    fingerprint = task.plan().fingerprint
    assert task.plan().fingerprint == copy_of(task).plan().fingerprint == fingerprint

    def records():
        return {path.name: path.read_bytes() for path in Path("records").glob("*.jsonl")}

    async with at.Engine("records", workers=1) as engine:

        async def tune(task):
            """The task's result, and the trials that this run measured."""
            run = engine.start(task, strategy="grid", trials=2, confirm=False)
            measured = [
                event.trial async for event in run.events() if isinstance(event, at.TrialFinished)
            ]
            return (await run.result())[task.name], measured

        first, measured = await tune(task)
        assert [trial.status for trial in measured] == ["ok", "ok"] and first.trials == measured
        assert first.cost == min(trial.cost for trial in measured)
        # A replay's winner is served only to whoever asks for the replay's own device.
        device = first.device if kind == "replay" else None
        assert at.Best.load("records", device=device).get(task.name) == first.config is not None

        written = records()
        again, measured = await tune(await make([Way.FINE, Way.SLOW]))
        assert (measured, again.trials, again.config) == ([], first.trials, first.config)
        assert records() == written

        edited = await make([Way.FINE, Way.SLOW], "/* edited */")
        assert (edited.name, edited.workload) == (task.name, task.workload)
        latest, measured = await tune(edited)
        assert len(measured) == 2 and latest.trials == measured
        assert at.Best.load("records", device=device).winner(task.name).cost == latest.cost


@pytest.mark.parametrize("kind", marked(CHECKED_BY_DEFAULT))
async def test_it_beats_its_default_in_a_race_and_resumes(kind, make):
    ways = [Way.FINE, Way.SLOW, Way.WRONG]
    unreferenced = {"expect" if kind == "command" else "reference": None}
    task = await make(ways, default={"WAY": Way.SLOW}, **unreferenced)
    async with at.Engine("records") as engine:

        async def tune(task, **options):
            return (await engine.start(task, strategy="grid", **options).result())["scale"]

        first = await tune(task, trials=2, confirm=False)
        assert [trial.config["WAY"] for trial in first.trials] == [Way.SLOW, Way.FINE]
        result = await tune(copy_of(task))
        assert result.trials[:2] == first.trials
        assert trial_at(result, WAY=Way.WRONG).status == "wrong_answer"
        assert (result.config, result.check) == ({"WAY": Way.FINE}, "default")
        assert result.speedup > 1.5 and result.interval[0] <= result.cost <= result.interval[1]
        assert at.Best.load("records").get("scale") == result.config

        source = task.plan().fingerprint["source"]
        edited = await make(ways, "/* edited */", default={"WAY": Way.SLOW}, **unreferenced)
        assert edited.plan().fingerprint["source"] != source

        size = {"size": lambda output: len(output)}
        scored = await make(ways, metrics=size, objective="size + WAY", limits="WAY > 0")
        result = await tune(scored, trials=2, confirm=False)
        assert statuses(result, "WAY") == {Way.FINE: "invalid", Way.SLOW: "ok"}
        assert result.cost == result.metrics["size"] + 1 and result.metrics["time"] > 0


@pytest.mark.parametrize("kind", marked(KINDS))
async def test_each_fault_gets_its_status_and_harms_no_other_candidate(kind, make):
    faults = KINDS[kind][2]
    ways = [*faults, Way.FINE]
    timeout = {"run_timeout": 2} if Way.HANG in faults else {}
    result = await tune_one(await make(ways), confirm=False, workers=1, **timeout)

    def way_of(config):  # A layer's built-in templates are fine.
        return ways[config["sketch"]] if kind == "tvm" else config.get("WAY", Way.FINE)

    assert {way_of(trial.config) for trial in result.trials} == {*ways}
    for trial in result.trials:
        status, pattern = faults.get(way_of(trial.config), ("ok", ""))
        assert trial.status == status and re.search(pattern, trial.error or ""), trial
    assert way_of(result.config) == Way.FINE
    assert result.check == ("unchecked" if kind in ("objective", "replay") else "reference")
