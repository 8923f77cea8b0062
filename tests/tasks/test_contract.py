"""What holds for every kind of task that builds its candidates. `cuda` needs a GPU."""

import pickle

import cloudpickle
import pytest

import aiotune as at
from tests import kinds
from tests.helpers import SEGFAULT, only, statuses, trial_at
from tests.kinds import Way


@pytest.fixture(params=["command", "opencl", "cuda on a fake driver", "cuda"])
def make(request, monkeypatch):
    if request.param == "opencl":
        kinds.require_pocl()
    elif "fake" in request.param:
        kinds.use_fake_gpus(monkeypatch)
    elif request.param == "cuda" and not kinds.has_device("cuda"):
        pytest.skip("needs an NVIDIA GPU")
    return getattr(kinds, request.param.split()[0])


async def test_it_beats_its_default_in_a_race_and_resumes(make):
    space = {"WAY": [Way.FINE, Way.SLOW, Way.WRONG]}
    unreferenced = {"expect" if make is kinds.command else "reference": None}
    task = make(space, default={"WAY": Way.SLOW}, **unreferenced)
    async with at.Engine("records") as engine:

        async def tune(task, **options):
            return (await engine.start(task, strategy="grid", **options).result())["scale"]

        first = await tune(task, trials=2, confirm=False)
        assert [trial.config["WAY"] for trial in first.trials] == [Way.SLOW, Way.FINE]
        result = await tune(pickle.loads(cloudpickle.dumps(task)))
        assert result.trials[:2] == first.trials
        assert trial_at(result, WAY=Way.WRONG).status == "wrong_answer"
        assert (result.config, result.check) == ({"WAY": Way.FINE}, "default")
        assert result.speedup > 1.5 and result.interval[0] <= result.cost <= result.interval[1]
        assert at.Best.load("records").get("scale") == result.config

        source = task.plan().fingerprint["source"]
        edited = make(space, "/* edited */", default={"WAY": Way.SLOW}, **unreferenced)
        assert edited.plan().fingerprint["source"] != source

        size = {"size": lambda output: len(output)}
        scored = make(space, metrics=size, objective="size + WAY", limits="WAY > 0")
        result = await tune(scored, trials=2, confirm=False)
        assert statuses(result, "WAY") == {Way.FINE: "invalid", Way.SLOW: "ok"}
        assert result.cost == result.metrics["size"] + 1 and result.metrics["time"] > 0


async def test_each_fault_gets_its_status_and_harms_no_other_candidate(make):
    expected = {
        Way.HANG: ("timeout", "the limit set by run_timeout"),
        Way.CRASH: ("crashed", "ILLEGAL_ADDRESS" if make is kinds.cuda else SEGFAULT),
        Way.BROKEN: ("build_error", "error"),
        Way.WRONG: ("wrong_answer", "is wrong"),
    }
    if make is not kinds.command:
        expected[Way.OVERRUN] = ("wrong_answer", "wrote past the end of args[0]")
        expected[Way.MEDDLE] = ("wrong_answer", "changed args[1], which is an input")
    task = make({"WAY": [*expected, Way.FINE]})
    result = await only(task, run_timeout=2, confirm=False, workers=1)
    for way, (status, words) in expected.items():
        trial = trial_at(result, WAY=way)
        assert (trial.status, words in trial.error) == (status, True), trial
    assert "no such thing" in trial_at(result, WAY=Way.BROKEN).error or make is kinds.opencl
    assert (result.config, result.check) == ({"WAY": Way.FINE}, "reference")
