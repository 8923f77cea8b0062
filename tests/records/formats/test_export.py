"""`aiotune export`, and the table of a result."""

import csv
import importlib.util
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotune as at
from aiotune.core.trial import Status
from aiotune.records import log
from aiotune.records.formats import csv_file, detect
from aiotune.records.record import Record, TaskKey
from tests.cli.commands import command
from tests.helpers import FIXTURES

OURS = FIXTURES / "records-v1"
TIMED = TaskKey("=gemm", {"n": 4}, "Some GPU", {"source": "1"})
SCORED = TaskKey("énergie", {}, "Some GPU", {"source": "2"}, maximize=True, timed=False)
TRIALS = {
    "=gemm": [
        at.Trial({"flag": "-O3", "status": "1", "t": [2, 4]}, Status.OK, 0.00123, None, 5, True, 1),
        at.Trial(
            {"flag": "@x;=1", "status": "", "t": None}, Status.CRASHED, None, "+a\nb", 0, seconds=2
        ),
    ],
    "énergie": [
        at.Trial({"+k": 1.0}, Status.TIMEOUT, None, "slow", seconds=3),
        at.Trial({"+k": True}, Status.OK, -2.5, None, 1, seconds=4, metrics={"cost": 7.0}),
    ],
}


@pytest.fixture
def folder():
    outdated = Record(
        replace(TIMED, fingerprint={"source": "0"}), replace(TRIALS["=gemm"][0], cost=1e-9)
    )
    records = [Record(key, trial) for key in (TIMED, SCORED) for trial in TRIALS[key.name]]
    log.LogWriter(Path("r")).append([outdated, *records])
    return "r"


@pytest.mark.parametrize("name", ["best.json", "best.json.gz"])
def test_best_reads_the_winners_as_it_reads_their_records(folder, name):
    log.LogWriter(Path(folder)).append([Record(replace(TIMED, device="B"), TRIALS["=gemm"][0])])
    for records in (OURS, folder):
        assert command("export", records, "-o", name).returncode == 0
        for device in (None, "Some GPU", "B"):
            assert [*at.Best.load(name, device=device)] == [*at.Best.load(records, device=device)]
    assert len(at.Best.load(name)) == 2 and Path(name).stat().st_size < 700


def test_a_gzipped_export_unpacks_to_its_own_name(folder):
    assert command("export", folder, "-o", "best.json.gz").returncode == 0
    assert Path("best.json.gz").read_bytes()[10:].startswith(b"best.json\0")


def test_winners_may_be_edited_by_hand():
    text = '// Mine\n{"version":1,"aiotune_winners":[{"name":"f","cost":1,"config":{"a":1},}]}'
    Path("best.json").write_text(text, "utf-16")
    assert at.Best.load("best.json").get("f") == {"a": 1}
    Path("best.json").write_text(text.replace("config", "confg"))
    with pytest.raises(at.InputError, match=r"winner 1.*Did you mean 'config'"):
        at.Best.load("best.json")


def test_a_table_holds_no_formula_and_is_read_back_as_it_was(folder):
    done = command("export", folder, "-o", "out.csv")
    assert "4 trials of 2 tasks" in done.stdout and "Left out 1 trial of earlier" in done.stderr
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        starts = {cell for row in csv.reader(file) for cell in row if cell[:1] in [*"=+-@"]}
    assert starts == {"-2.5"}
    _, records = detect.read(Path("out.csv"))
    assert repr([record.trial.config for record in records]) == repr(
        [trial.config for trials in TRIALS.values() for trial in trials]
    )
    assert [record.trial for record in records] == [*TRIALS["=gemm"], *TRIALS["énergie"]]
    keys = [replace(record.task_key, fingerprint={}) for record in records]
    assert keys == [replace(key, fingerprint={}) for key in (TIMED, TIMED, SCORED, SCORED)]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.text("=+-@'\" ,;.1e\t\r\n#atrue") | st.lists(st.integers()) | st.floats(-1e9, 1e9))
def test_any_value_comes_back_from_its_cell(value):
    ((cell,),) = csv.reader([csv_file.format_row([value])])
    assert repr(csv_file.parse_cell(cell.strip())) == repr(value)
    assert isinstance(value, float) or not cell.lstrip().startswith(tuple("=+-@"))


@pytest.mark.parametrize("key", [TIMED, SCORED], ids=["timed", "scored"])
def test_t4_holds_one_task_and_is_read_back(folder, key):
    refused = command("export", folder, "-o", "out.t4.json")
    assert refused.returncode == 2 and "=gemm (n=4)" in refused.stderr
    assert command("export", folder, "-o", "out.t4.json", "--task", key.name).returncode == 0
    _, records = detect.read(Path("out.t4.json"))
    assert replace(records[0].task_key, fingerprint=key.fingerprint) == key
    for record, trial in zip(records, TRIALS[key.name], strict=True):
        assert (record.trial.config, record.trial.cost) == (trial.config, pytest.approx(trial.cost))


def test_t4_passes_the_schema_that_kernel_tuner_ships():
    jsonschema = pytest.importorskip("jsonschema")
    if (found := importlib.util.find_spec("kernel_tuner")) is None:
        pytest.skip("kernel_tuner holds the schema")
    schema = Path(found.origin).parent / "schema" / "T4" / "1.0.0" / "results-schema.json"
    trials = [at.Trial({"a": 1}, status, 1.0 if status == "ok" else None) for status in Status]
    log.LogWriter(Path("r")).append([Record(TIMED, trial) for trial in trials])
    assert command("export", "r", "--format", "t4", "-o", "out").returncode == 0
    document = json.loads(Path("out").read_text())
    jsonschema.validate(document, json.loads(schema.read_text()))
    assert len(document["results"]) == len(Status) - 1  # A stopped trial is left out.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "out.txt"], "does not tell the format"),
        (["-o", "r/run.jsonl", "--format", "csv"], "records may be lost"),
        (["-o", "r/run.jsonl.gz", "--format", "csv"], "records may be lost"),
        (["-o", "b.json", "--threads", "2"], "--threads is for a model"),
        (["-o", "b.json", "--task", "energie"], "Did you mean 'énergie'"),
        (["-o", "b.json", "--device", "other"], "Some GPU"),
        (["-o", "db", "--format", "metaschedule"], "--model model.onnx"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(folder, words, message):
    done = command("export", folder, *words)
    assert done.returncode == 2 and message in done.stderr
    assert [*Path().iterdir()] == [Path(folder)]


async def test_results_become_a_dataframe(monkeypatch):
    pytest.importorskip("pandas")
    tasks = [
        at.Objective(lambda x: 1 / x, space={"x": [0, 2]}, name="f"),
        at.Objective(lambda cost: cost, space={"cost": [3]}, name="g"),
    ]
    result = await at.tune(tasks, trials=3)
    frame = result.to_dataframe()
    assert frame.groupby("task")["cost"].min().to_dict() == {"f": 0.5, "g": 3}
    assert frame[frame.status != "ok"].x.tolist() == [0]
    assert result["g"].to_dataframe()["knob:cost"].tolist() == [3]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"install.* pandas"):
        result.to_dataframe()
