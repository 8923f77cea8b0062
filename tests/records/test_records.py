"""The record format, the log and `Best`."""

import codecs
import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.core import machine
from aiotune.records import log
from aiotune.records.record import NewerFormat, Record, TaskKey, parse
from tests.helpers import FIXTURES

numbers = st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | numbers | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
dicts = st.dictionaries(st.text(), values, max_size=3)
trials = st.builds(at.Trial, dicts, st.just(at.Status.OK), numbers) | st.builds(
    at.Trial, dicts, st.sampled_from(list(at.Status)[1:]), st.none(), st.text()
)
task_keys = st.builds(TaskKey, st.text(), dicts, st.text(), st.just({"source": "a"}), st.booleans())


def record(x, cost, *, name="k", workload=None, device=None, source="a"):
    key = TaskKey(name, workload or {}, device or machine.cpu_name(), {"source": source})
    status = at.Status.CRASHED if cost is None else at.Status.OK
    return Record(key, at.Trial({"x": x}, status, cost), time=1.0)


def save(*records):
    log.LogWriter(Path("r")).append(records)
    return max(Path("r").iterdir())


@given(task_keys, trials)
def test_a_record_is_one_line_that_reads_back_the_same(key, trial):
    original = Record(key, trial, time=1.5)
    line = original.to_line()
    assert len(line.splitlines()) == 1
    assert repr(parse(line)) == repr(original)


@given(st.data())
def test_a_line_with_any_field_replaced_is_read_or_refused(data):
    fields = json.loads(record(1, 1.0).to_line())
    part = data.draw(st.sampled_from([fields, fields["task"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(values)
    with contextlib.suppress(ValueError, NewerFormat):
        parsed = parse(json.dumps(fields))
        assert (parsed.trial.cost is None) == (parsed.trial.status != "ok")


def test_a_file_cut_at_any_byte_keeps_its_whole_lines():
    path = save(record(1, 3.0), record("é", 2.0))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert len(list(log.read(path, pytest.fail))) == whole[: size + 1].count(b"\n")


def test_damage_is_reported_by_file_and_line_and_the_rest_is_kept(caplog):
    path = save(record(1, 3.0))
    path.write_text(f"{path.read_text()}<<<<<<< HEAD\n[1]\n{record(2, 1.0).to_line()}")
    assert at.Best.load("r").get("k") == {"x": 2}
    assert f"{path}, line 2 was skipped: it is not JSON. So were 1 more." in caplog.text


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.rstrip().encode(),
    ],
)
def test_files_as_editors_save_them(resave):
    path = save(record(1, 3.0), record(2, 2.0))
    path.write_bytes(resave(path.read_text()))
    assert [found.trial.cost for found in log.read(path.parent, pytest.fail)] == [3.0, 2.0]


def test_a_newer_format_is_refused_by_name():
    path = save(record(1, 3.0))
    path.write_text(path.read_text().replace('"version":1', '"version":99'))
    with pytest.raises(at.InputError, match="line 1 is in record format 99"):
        at.Best.load("r")


def test_format_1_opens_whole():
    folder = FIXTURES / "records-v1"
    records = list(log.read(folder, pytest.fail))
    assert {found.trial.status for found in records} == set(at.Status) - {at.Status.STOPPED}
    assert {found.kind for found in records} == {"trial", "winner", "retracted"}
    stored = "".join(file.read_text() for file in sorted(folder.iterdir()))
    assert "".join(found.to_line() for found in records) == stored
    best = at.Best.load(folder, device="Example CPU")
    assert best.get("matmul", {"n": 512}) == {"MR": 4, "tile": [2, 8]}
    assert best.get("accuracy") == {"rate": 0.01}
    raced = best.winner("blur")
    assert (raced.config, raced.interval) == ({"k": 3}, (0.0021, 0.0023))


def test_best_goes_by_name_and_workload():
    save(record([1], 3.0, workload={"n": 1, "shape": [2, 3]}), record(2, 1.0, workload={"n": 2}))
    save(record(3, 0.5, workload={"n": 2}), record(4, None, workload={"n": 2}))
    best = at.Best.load("r")
    best.get("k", {"shape": (2, 3), "n": 1})["x"].append("only a copy")
    assert best.get("k", {"shape": (2, 3), "n": np.int64(1)}) == {"x": [1]}
    assert best.get("k", {"n": 2}) == {"x": 3}
    assert best.get("k", {"n": 3}, default="mine") == "mine"
    assert best.get("other") is None
    with pytest.raises(at.InputError, match="several workloads"):
        best.get("k")


def test_best_never_ranks_two_versions_of_a_source_together():
    save(record(1, 1.0, source="old"), record(2, 5.0, source="new"))
    save(record(3, None, source="broken"))
    assert at.Best.load("r").get("k") == {"x": 2}


def test_best_prefers_this_device_and_warns_of_another(caplog):
    elsewhere = save(record(2, 1.0, device="Other CPU"))
    save(record(1, 5.0))
    save(record(3, 0.5, device="Other CPU"))
    assert at.Best.load("r").get("k") == {"x": 1}
    assert at.Best.load("r", device="Other CPU").get("k") == {"x": 3}
    assert caplog.text == ""
    assert at.Best.load(elsewhere).get("k") == {"x": 2}
    assert "k on Other CPU" in caplog.text


def test_the_warning_of_other_devices_stays_short(caplog):
    save(*(record(1, 1.0, name=f"k{n}", device="Other CPU") for n in range(50)))
    assert len(at.Best.load("r")) == 50
    assert caplog.text.count("Other CPU") == 3 and "and 47 more" in caplog.text


def test_a_missing_folder_is_an_error_unless_allowed():
    with pytest.raises(at.InputError, match="does not exist"):
        at.Best.load("nowhere")
    assert at.Best.load("nowhere", missing_ok=True).get("k", {}, {"x": 1}) == {"x": 1}


@pytest.mark.parametrize(("source", "served"), [("a", 1), ("edited", 2)])
def test_a_wrong_answer_on_another_device_unseats_a_winner_only_if_the_code_differs(source, served):
    theirs = record(2, 9.0, device="other", source=source)
    wrong = Record(theirs.task_key, at.Trial({"x": 1}, at.Status.WRONG_ANSWER))
    save(record(1, 1.0), wrong, theirs)
    assert at.Best.load("r").get("k") == {"x": served}
