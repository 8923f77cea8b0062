"""`aiotune import`. Each sample holds the same four trials: 4 ms, 2 ms, a failure and 3 ms."""

import codecs
import gzip
import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotune as at
from aiotune.records import log
from aiotune.records.formats import detect
from aiotune.records.record import parse
from tests.cli.commands import command
from tests.helpers import FIXTURES, tune_one
from tests.records.sample_records import task_key, tried, write_run

SAMPLES = FIXTURES / "formats"
OURS = FIXTURES / "records-v1" / "run.jsonl"
DATABASE = "database_tuning_record.json"
NAMES = ["cache.json", "t4.json", "autotvm.log", "auto_scheduler.json", "table.csv", DATABASE]
COSTS = [0.004, 0.002, None, 0.003]
SAVED = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16 in gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "comments": lambda text: ("# mine\n\n" + text.replace("\n", "\n\n  # note\n")).encode(),
}


def text_of(name):
    return (SAMPLES / name).read_text("utf-8")


def read(content, name="data"):
    folder = Path("my résults")
    folder.mkdir(exist_ok=True)
    shutil.copyfile(SAMPLES / "database_workload.json", folder / "other half")
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    source, records = detect.read(folder / name)
    return records, "\n".join(source.warnings)


def costs(records):
    return [record.trial.cost and round(record.trial.cost, 9) for record in records]


@pytest.mark.parametrize("name", [*NAMES, OURS])
def test_a_file_is_known_by_its_content_however_it_was_saved(name):
    clean, warnings = read(text_of(name))
    assert not warnings and (name == OURS or costs(clean) == COSTS)
    for how, save in SAVED.items():
        records, warnings = read(save(text_of(name)))
        assert not warnings, how
        assert [(r.task_key, r.trial) for r in records] == [(r.task_key, r.trial) for r in clean], (
            how
        )


def test_what_each_format_says_is_kept():
    first, second, failed, _ = read(text_of("cache.json"))[0]
    assert (first.task_key.label, first.task_key.device) == (
        "blur_é (problem_size=[64, 48])",
        "Example GPU",
    )
    assert first.trial == at.Trial(
        {"block": 8, "mode": "a"}, "ok", 0.004, None, 2, False, 1.0, {"GB/s": 10.0}
    )
    assert (first.time, second.trial.checked) == (1709287200, True)
    assert failed.trial.status == "build_error"
    assert read(text_of("t4.json"))[0][0].trial.seconds == pytest.approx(0.908)

    first = read(text_of("autotvm.log"))[0][0]
    assert first.task_key.workload == {"args": ["float32[64,48]", [1, 1]]}
    assert first.trial.config == {"block": [-1, 8], "mode": "a"}
    early = {"i": ["llvm", "blur", [], {}, [], {"e": [["n", "ot", 4]]}], "r": [[1e9], 7, 1, 1]}
    (old,), _ = read(json.dumps(early))
    assert (old.trial.config, old.trial.status) == ({"n": 4}, "timeout")
    assert read(text_of("auto_scheduler.json"))[0][0].task_key.label == "blur (args=[64, 48])"
    key = read(text_of(DATABASE))[0][0].task_key
    assert (key.name, key.device) == ("blur", "llvm skylake")


@pytest.mark.parametrize("name", ["cache.json", "t4.json"])
def test_what_follows_the_entries_is_not_taken_for_one(name):
    document = json.loads(text_of(name))
    document = dict(sorted(document.items())) | {"host": {"timestamp": 1}}
    records, warnings = read(json.dumps(document))
    assert (costs(records), warnings) == (COSTS, "")


@pytest.mark.parametrize("ending", ["", ",", ",\n", "\n}"])
def test_a_cache_that_was_never_closed_is_whole(ending):
    records, warnings = read(text_of("cache.json").removesuffix("\n}\n}\n") + ending)
    assert (costs(records), warnings) == (COSTS, "")


@pytest.mark.parametrize(
    ("name", "good", "bad", "message"),
    [
        ("cache.json", '"time": 2.0,', '"time": 2.0 oops', "line 10: it is not JSON"),
        ("cache.json", '_time": 4}', '_time": 4', "line 10: it is not JSON"),
        ("cache.json", '"time": 2.0', '"time": NaN', "line 10: its time is nan"),
        ("cache.json", '"block": 16', '"blok": 16', "line 10: it has no 'block'. Is that 'blok'?"),
        ("t4.json", "[1000, 3000]}", "[1000, 3000}", "line 3: it is not JSON"),
        ("t4.json", '"block": 16', '"block": ' + "[" * 50 + "]" * 50, "line 3: its config is nest"),
        ("t4.json", '"block": 16', '"block": ' + "[" * 5000, "line 3"),
        ("autotvm.log", "[0.002], 0", '["x"], 0', "line 2: its times are not"),
        ("auto_scheduler.json", "[0.002]", "[0.0", "line 2: it is not JSON"),
        (DATABASE, "[0.002]", "null", "line 2: its times are not"),
        ("table.csv", "2.0", "quick", "line 3: its time_ms is 'quick'"),
    ],
    ids=range(11),
)
def test_damage_is_named_by_its_line_and_the_rest_is_kept(name, good, bad, message):
    records, warnings = read(text_of(name).replace(good, bad))
    assert costs(records) == [0.004, None, 0.003]
    assert f"data, {message}" in warnings and "\n" not in warnings


def test_our_own_records_are_stored_only_if_they_are_json():
    first, second, *_ = text_of(OURS).splitlines()
    records, warnings = read(first.replace('"MR":4', '"MR":NaN') + "\n" + second)
    assert costs(records) == [0.0011] and "line 1: its config or workload holds nan" in warnings


def test_a_damaged_last_entry_does_not_lose_the_unit_that_follows_it():
    records, warnings = read(text_of("t4.json").replace('"unit": "ms"', '"unit" "ms"'))
    assert costs(records) == COSTS[:3] and "line 5" in warnings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n# nothing\n", "is empty"),
        ("[" * 100_000, "is not T4 results"),
        ('{"ConfigurationSpace": {}}', "is a T1 problem"),
        ("llvm\tgASVAAAAAAAAAAAA\tgASVAAAAAAAAAAAA\t0.1\n", "pickles"),
        ('{"version": 2, "new": []}\n', "line 1 is in record format 2"),
        ('{"version": 3, "aiotune_winners": []}', "is in record format 3"),
        (text_of("t4.json").replace("1.0.0", "2.0.0"), "T4 version 2.0.0"),
        (text_of("t4.json").replace("microseconds", "fortnights"), "timeunit"),
        (text_of("cache.json").replace('"objective": "time"', '"objective": "q"'), "--better"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_refused_by_name(content, message):
    with pytest.raises(at.InputError, match=f"data.*{message}"):
        read(content)


def test_a_gzip_bomb_is_refused_in_little_memory():
    bomb = gzip.compress(bytes(8 << 20)) * 2000
    Path("r").mkdir()
    Path("r/bomb.jsonl.gz").write_bytes(bomb)
    tracemalloc.start()
    try:
        for load in (lambda: read(bomb), lambda: at.Best.load("r")):
            with pytest.raises(at.InputError, match="unpacks to more than 250 times"):
                load()
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_an_objective_other_than_time_keeps_its_direction():
    text = text_of("cache.json").replace('"time"', '"GFLOP/s"')
    Path("rate").write_text(text, "utf-8")
    Path("odd").write_text(text.replace("GFLOP/s", "q"), "utf-8")
    assert command("import", "rate", "--records", "r").returncode == 0
    assert command("import", "odd", "--better", "lower", "--name", "q", "--records", "r").stdout
    assert {(winner.cost, winner.timed) for winner in at.Best.load("r")} == {
        (4.0, False),
        (2.0, False),
    }


def test_importing_twice_adds_nothing_and_a_grown_file_adds_what_is_new():
    def added(*files):
        done = command("import", *files, "--records", "r", "--json")
        return [report["added"] for report in json.loads(done.stdout)]

    Path("part").write_text("".join(text_of("autotvm.log").splitlines(True)[:3]))
    assert added("part") == [3]
    files = [SAMPLES / name for name in NAMES[:-1]]
    assert added(*files) == [4, 4, 1, 4, 4] and added(OURS.parent) > [0]
    before = {file: file.read_bytes() for file in Path("r").iterdir()}
    Path("renamed").write_bytes(gzip.compress(text_of("t4.json").encode()))
    assert added(*files, OURS, "renamed") == [0] * 7
    assert {file: file.read_bytes() for file in Path("r").iterdir()} == before
    best = at.Best.load("r")
    assert best.get("blur_é") == best.get("t4") == best.get("table") == {"block": 16, "mode": "a"}
    assert all(winner in best for winner in at.Best.load(OURS))
    assert command("report", "r").returncode == 0 and "blur.x86" in Path("report.html").read_text(
        "utf-8"
    )


def test_a_bad_file_does_not_hold_back_the_others():
    done = command("import", "absent.json", SAMPLES / "cache.json", "--records", "r")
    assert done.returncode == 2 and "absent.json does not exist" in done.stderr
    assert costs(log.read(Path("r"), pytest.fail)) == COSTS


async def test_imported_trials_are_replayed_and_guide_a_search_but_yield_to_measurements():
    command("import", SAMPLES / "t4.json", "--records", "r")
    assert at.Replay("r").optimum == at.Replay(SAMPLES / "autotvm.log").optimum == 0.002
    space = {"block": range(1, 2000), "mode": ["a", "b"]}
    task = at.Objective(lambda block, mode: block, space=space, name="other")
    assert (await tune_one(task, trials=1, records="r", strategy="xgb")).config == {
        "block": 16,
        "mode": "a",
    }
    (winner,) = (found for found in at.Best.load("r") if found.name == "other")
    command(
        "import",
        SAMPLES / "table.csv",
        "--name",
        "other",
        "--device",
        winner.device,
        "--records",
        "r",
    )
    assert at.Best.load("r").winner("other") == winner


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1200), st.integers(0, 12), st.text('[]{}",:-.e019\n', max_size=4))
def test_any_edit_is_read_or_refused(name, place, cut, put):
    text = text_of(name)
    place %= len(text)
    try:
        records, _ = read(text[:place] + put + text[place + cut :])
        is_sound = all(parse(record.to_line().strip()).trial == record.trial for record in records)
    except at.InputError as error:
        is_sound = "my résults" in str(error)
    assert is_sound


def test_several_devices_are_not_merged_under_one_name():
    write_run(Path("two"), *(tried(task_key("k", device=name), 1.0, x=1) for name in "AB"))
    done = command("import", *Path("two").iterdir(), "--device", "C", "--records", "r")
    assert done.returncode == 2 and "one device, but" in done.stderr
    assert len(at.Best.load("r", missing_ok=True)) == 0
