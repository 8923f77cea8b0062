"""The reducer follows its stated rule, and all that reads records agrees with it."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.core.trial import RaceStats, Status
from aiotune.engine.warm_start import add_hints
from aiotune.models.tuning.record_lookup import KernelRecords
from aiotune.records import log
from aiotune.records.index import RecordIndex
from aiotune.records.record import RETRACTED, TRIAL, WINNER, Record, TaskKey
from aiotune.records.reducer import Reducer
from aiotune.ui.report import History, summarize_leader
from tests.cli.commands import command
from tests.helpers import tune_one

KEY = TaskKey("f", {}, "here", {"source": "1"})
EDITED = TaskKey("f", {}, "here", {"source": "2"})
ELSEWHERE = TaskKey("f", {}, "there", {"source": "1"})
OTHER_TASK = TaskKey("g", {}, "here", {"source": "1"}, maximize=True)
LIMITS = 1.0, 1.0


def worked(x, cost, key=KEY, time=1):
    return Record(key, at.Trial({"x": x}, Status.OK, cost), time=time)


def failed(x, status, key=KEY, time=1):
    limits = LIMITS if status is Status.TIMEOUT else None
    return Record(key, at.Trial({"x": x}, status, error="no"), limits=limits, time=time)


def retracted(x, status=Status.WRONG_ANSWER, key=KEY, time=1):
    return dataclasses.replace(failed(x, status, key, time), kind=RETRACTED)


def won(x, cost, key=KEY, time=1, led=None):
    """The winner of a race among trials whose best was `led`, or else a plain winner."""
    race = None if led is None else RaceStats((0.0, 9.0), [], None, None, None, "", {"x": led})
    return Record(key, worked(x, cost).trial, WINNER, time=time, race_stats=race)


keys, times = st.sampled_from([KEY, KEY, EDITED, ELSEWHERE, OTHER_TASK]), st.integers(1, 4)
xs, costs = st.sampled_from([1, 1.0, 2, 3]), st.integers(1, 9)
failures = st.sampled_from([status for status in Status if status is not Status.OK])
working_trials = st.builds(worked, xs, costs, keys, times)
retractions = st.builds(retracted, xs, failures, keys, times)
histories = st.lists(
    working_trials
    | retractions
    | st.builds(failed, xs, failures, keys, times)
    | st.builds(won, xs, costs, keys, times, st.none() | xs),
    min_size=8,
    max_size=30,
)


def standing(records):
    """A naive model: the working records that rules 1 and 2 do not void, found pair by pair."""

    def voids(failure, record, *, read_later):
        if failure.task_key != record.task_key or text_of(failure) != text_of(record):
            return False
        if read_later:
            return failure.kind == RETRACTED or failure.trial.status is Status.WRONG_ANSWER
        retried = failure.trial.status in ("timeout", "build_error", "run_error")
        return failure.kind == RETRACTED and (not retried or record.time <= failure.time)

    return [
        record
        for i, record in enumerate(records)
        if record.trial.cost is not None
        and not any(voids(other, record, read_later=j > i) for j, other in enumerate(records))
    ]


def text_of(record):
    return json.dumps(record.trial.config, separators=(",", ":"))


def best_cost(key, records):
    costs = [record.trial.cost for record in records if record.task_key == key]
    return (max if key.maximize else min)(costs, default=None)


def served(*records, device="here"):
    winner = Reducer(records).winner(KEY.task, device)
    return winner and winner.trial.config["x"]


@given(histories)
def test_a_configs_outcome_is_its_best_trial_that_stands(records):
    trials = [record for record in standing(records) if record.kind == TRIAL]
    for version in Reducer(records).versions.values():
        tried = {text_of(r) for r in records if r.task_key == version.key and r.kind != WINNER}
        assert {config: record.trial.cost for config, record in version.outcomes()} == {
            config: best_cost(version.key, [r for r in trials if text_of(r) == config])
            for config in tried
        }
        working = [record for record in version.trials if record.trial.cost is not None]
        assert working == [record for record in trials if record.task_key == version.key]


@given(histories)
def test_no_void_record_ever_leads(records):
    for version in Reducer(records).versions.values():
        assert version.leader is None or any(version.leader is r for r in standing(records))


@given(st.lists(working_trials, min_size=4), retractions, st.data())
def test_the_best_of_the_rest_leads_wherever_a_retraction_is(records, retraction, data):
    records.insert(data.draw(st.integers(0, len(records))), retraction)
    for key in (KEY, OTHER_TASK):
        own = [record for record in records if record.task_key == key]
        winner = Reducer(own, keep_trials=False).winner(key.task, key.device)
        assert (winner and winner.trial.cost) == best_cost(key, standing(own))


@given(st.lists(working_trials | st.builds(failed, xs, st.just(Status.CRASHED), keys), min_size=4))
def test_a_devices_winner_is_the_best_of_the_version_that_worked_last(records):
    working = [record for record in standing(records) if record.task_key.task == KEY.task]
    for device in ("here", "there"):
        winner = Reducer(records).winner(KEY.task, device)
        if candidates := [r for r in working if r.task_key.device == device] or working:
            key = candidates[-1].task_key
            assert (winner.task_key, winner.trial.cost) == (key, best_cost(key, working))
        else:
            assert winner is None


@given(histories)
def test_the_winners_are_the_same_without_trials_and_through_json(records):
    whole, stored = Reducer(), Reducer(keep_trials=False)
    for record in records:
        stored = Reducer.from_json(json.loads(json.dumps(stored.to_json())))
        whole.add(record)
        stored.add(record)
        assert stored.winners("here") == whole.winners("here")
    assert not any(version.trials for version in stored.versions.values())


def test_a_race_stands_until_a_trial_beats_the_searchs_best():
    raced = worked(1, 1), worked(2, 2), won(2, 3, led=1)
    assert served(*raced) == served(*raced, worked(3, 2)) == 2
    assert served(*raced, worked(3, 0.5)) == 3
    assert served(worked(3, 0.5), *raced) == 3, "the race did not know of the best trial"


def test_a_plain_winner_starts_the_ranking_again():
    narrowed = worked(1, 1), worked(2, 5), won(2, 5)
    assert (served(*narrowed), served(*narrowed, worked(3, 4))) == (2, 3)


@pytest.mark.parametrize("retried", [Status.TIMEOUT, Status.RUN_ERROR])
def test_only_a_retraction_that_may_be_retried_yields_to_a_later_trial(retried):
    for status, time, x in [(retried, 3, 1), (retried, 2, 2), (Status.CRASHED, 3, 2)]:
        assert served(worked(2, 2), retracted(1, status, time=2), worked(1, 1, time=time)) == x


def test_a_retraction_does_not_promote_a_config_from_before_the_space_was_narrowed():
    narrowed = dataclasses.replace(KEY, space="only 1")
    assert served(worked(1, 1), worked(2, 2), retracted(1, key=narrowed)) is None


@pytest.mark.parametrize("failure", [failed, retracted])
def test_a_later_version_discredits_a_leader_but_another_device_does_not(failure):
    first = worked(1, 1), worked(2, 2)
    assert served(*first, failure(1, Status.WRONG_ANSWER, EDITED)) is None
    assert served(*first, failure(1, Status.CRASHED, EDITED)) == 1
    assert served(*first, failure(1, Status.WRONG_ANSWER, ELSEWHERE)) == 1


def test_a_record_of_an_unknown_kind_is_ignored():
    assert served(worked(1, 1), dataclasses.replace(retracted(1), kind="note")) == 1


@pytest.mark.parametrize("retraction_first", [True, False])
async def test_every_reader_agrees_on_a_retraction_by_a_run_that_overlapped(retraction_first):
    task = at.Objective(lambda x: x, {"x": [1, 2, 3]}, name="f")
    await tune_one(task, records="r", strategy="grid")
    key = next(log.read(Path("r"), pytest.fail)).task_key
    shutil.rmtree("r")
    wary = [worked(3, 3, key), worked(1, 1, key), retracted(1, key=key, time=2)]
    unaware = [worked(2, 2, key), worked(1, 1, key, time=3), won(1, 1, key, time=4, led=1)]
    Path("r").mkdir()
    for name, run in zip("ab" if retraction_first else "ba", (wary, unaware), strict=True):
        Path(f"r/{name}.jsonl").write_text("".join(record.to_line() for record in run))
    expected = {(1, None), (2, 2), (3, 3)}

    def pairs(trials):
        return {(trial.config["x"], trial.cost) for trial in trials}

    assert at.Best.load("r").get("f") == {"x": 2}

    (version,) = History(Path("r"), pytest.fail).versions
    assert summarize_leader(version).config == {"x": 2}
    assert pairs(record.trial for record in version.trials) == expected

    for name in ("best.json", "trials.csv"):
        assert command("export", "r", "-o", name).returncode == 0
    assert at.Best.load("best.json").get("f") == {"x": 2}
    rows = csv.DictReader(Path("trials.csv").read_text("utf-8-sig").splitlines())
    assert {(int(row["x"]), json.loads(row["cost"] or "null")) for row in rows} == expected

    assert pairs(at.Replay("r").plan().recorded.values()) == expected

    kernel = Mock(identity={}, conditions={}, workload={}, device_name=key.device)
    kernel.admits = task.admits
    kernel.kernel.digest = key.fingerprint["source"]
    to_compile = KernelRecords(log.read(Path("r"), pytest.fail)).match([kernel])[kernel]
    assert [trial.config["x"] for trial in to_compile.trials] == [2, 3]

    index = RecordIndex(Path("r"))
    assert not list(index.read_tasks((), pytest.fail))
    similar = SimpleNamespace(
        joint_group=None, task=task, task_key=dataclasses.replace(key, workload={"n": 2})
    )
    add_hints([similar], index, ())
    assert [{(config["x"], loss) for config, loss in hints} for hints in similar.hints] == [
        expected
    ]

    resumed = await tune_one(task, records="r")
    assert (resumed.config, pairs(resumed.trials)) == ({"x": 2}, expected)
    assert len(log.files(Path("r"))) == 2, "nothing was measured, and nothing had to be corrected"


def test_a_retraction_in_an_earlier_file_unseats_another_versions_earlier_leader():
    began_first = worked(1, 1, time=2), worked(2, 2, time=3), retracted(1, time=5)
    assert served(*began_first, worked(1, 1, EDITED, time=4)) == 2
    assert served(*began_first, worked(1, 1, EDITED, time=6)) == 1  # The edit may have mended it.
    reducer = Reducer([*began_first, worked(1, 1, EDITED, time=4)])
    assert Reducer.from_json(reducer.to_json()).winner(KEY.task, "here").trial.config == {"x": 2}
