"""Replays: the virtual clock, the command, and the reading of recordings."""

import codecs
import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.runners.replay.task import read_recordings
from aiotune.search.registry import STRATEGIES
from aiotune.tasks.workloads import member_for, members
from tests.helpers import aiotune, tune_one

SMALL = "tile,scale,kind,status,time_ms\n8,0.5,café,ok,1.5\n16,2,b,compile_error,\n4,2,b,ok,0.25\n"


def bowl(name="bowl.csv", centre=7):
    points = [(a, b) for a in range(16) for b in range(16) if (a + b) % 5]
    rows = [f"{a},{b},ok,{1 + abs(a - centre) + abs(b - 11)}" for a, b in points]
    Path(name).write_text("\n".join(["a,b,status,time_ms", "0,0,runtime_error,", *rows]))
    return name


async def test_every_strategy_exhausts_a_recording_and_a_seed_repeats_it():
    task = at.Replay(bowl())
    async with at.Engine(workers=3) as engine:
        for strategy in STRATEGIES:
            runs = [engine.start(task, strategy=strategy, seed=seed) for seed in (1, 1, 2)]
            first, again, other = [(await run.result())["bowl"] for run in runs]
            assert first.trials == again.trials
            assert (first.trials != other.trials) == (strategy != "grid")
            assert len({str(trial.config) for trial in first.trials}) == task.config_count == 205
            assert (first.config, first.cost) == ({"a": 7, "b": 11}, task.optimum)


async def test_the_clock_is_virtual_and_workers_share_it():
    Path("t.csv").write_text("k,time_ms,seconds\n" + "".join(f"{k},1,100\n" for k in range(50)))
    for workers, trials in ((None, 10), (3, 30)):
        result = await at.tune(at.Replay("t.csv"), seconds=1050, workers=workers, strategy="grid")
        assert (len(result["t"].trials), result.seconds, result.reason) == (trials, 1050, "seconds")


async def test_records_replay_though_they_are_few_of_a_huge_space():
    space = dict.fromkeys("abcdef", range(1000))
    tasks = [at.Objective(lambda **k: -k["a"], space, name=name, maximize=True) for name in "xy"]
    live = await at.tune(tasks, trials=80, strategy="random", records="r")
    with pytest.raises(at.InputError, match=r"several tasks\. Choose one .* 'x', 'y'"):
        at.Replay("r")
    replayed = await tune_one(at.Replay("r", task="x"), strategy="xgb", records="r")
    assert (replayed.config, len(replayed.trials)) == (live["x"].config, len(live["x"].trials))
    assert "replay" not in at.Best.load("r", device="another").winner("x").device


async def test_a_replay_does_not_mix_with_live_tasks():
    with pytest.raises(at.InputError, match="virtual clock"):
        await at.tune([at.Replay(bowl()), at.Objective(lambda x: x, {"x": [1]})])


def test_the_command_compares_strategies_and_warm_starts():
    shown = aiotune("replay", bowl(), "--strategy", "xgb,grid", "--trials", 50, "--seeds", 2).stdout
    assert shown.splitlines()[0] == "bowl: 205 configs, best 1.00 ms"
    assert [line.split()[::2] for line in shown.splitlines()[3:]] == [
        ["xgb", "1.000"],
        ["grid", "0.200"],
    ]
    assert aiotune("replay", "bowl.csv", "--records", "r").returncode == 0
    warm = aiotune("replay", bowl("other.csv", 8), "--warm-start", "r", "--trials", 5, "--json")
    (report,) = json.loads(warm.stdout)
    assert (report["optimum"], report["trials"]) == (0.001, 5)
    assert report["best_so_far"][0] == 0.002
    from_table = aiotune("replay", "other.csv", "--warm-start", "bowl.csv", "--trials", 1, "--json")
    assert json.loads(from_table.stdout)[0]["cost"] == 0.002


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: ("sep=;\n" + text.replace(",", ";").replace(".", ",")).encode("cp1252"),
        lambda text: (
            "# note\n\n" + text.replace(",", ", ").replace("time_ms", "Time_ms") + ",,,,\n"
        ).encode(),
        lambda text: text.replace("café", '"café"').replace(",\n", "\n").rstrip().encode(),
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(save):
    Path("clean.csv").write_bytes(SMALL.encode())
    Path("saved.csv").write_bytes(save(SMALL))
    clean = read_recordings(Path("clean.csv"), None)[0].trials
    assert (clean[0].config, clean[0].cost) == ({"tile": 8, "scale": 0.5, "kind": "café"}, 0.0015)
    assert read_recordings(Path("saved.csv"), None)[0].trials == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows"),
        (b"a,timems\n1,2", "no column 'time_ms'.*Is that 'timems'"),
        (b"a,a,time_ms\n1,2,3", "a name of its own"),
        (b"a,time_ms\n\n1,2,5", "line 3: it has 3 cells"),
        (b"time_ms,a,b\n1,2", "line 2: it has 2 cells"),
        (b"a,time_ms\n1,fast", "line 2: its time_ms is 'fast'"),
        (b"a,time_ms\n1,-1", "not a number above zero"),
        (b"a,status,time_ms\n1,good,1", "its status, 'good'"),
        (gzip.compress(SMALL.encode())[:-9], "Cannot read"),
        (gzip.compress(bytes(1 << 20)) * 300, "more than 250 times its size"),
    ],
    ids=range(10),
)
def test_damage_is_named(content, message):
    Path("t.csv").write_bytes(content)
    with pytest.raises(at.InputError, match=message):
        at.Replay("t.csv")


@given(st.text('ab1.,;"[]{}:-e#\n\r\0 ', max_size=40))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text("a,b,time_ms\n1,2,3\n" + text)
    try:
        is_sound = at.Replay(path).optimum <= 0.003
    except at.InputError as error:
        is_sound = "any.csv" in str(error)
    assert is_sound


def test_a_quoted_cell_keeps_its_line_break():
    Path("t.csv").write_text('k,time_ms\n"a\nb",1\n')
    assert read_recordings(Path("t.csv"), None)[0].trials[0].config == {"k": "a\nb"}


def test_later_columns_are_metrics_and_repeated_rows_give_their_median():
    Path("t.csv").write_text("k,time_ms,watts\n1,9,30\n1,1,10\n2,4\n1,2,20\n")
    assert [
        (trial.config, trial.cost, trial.metrics)
        for trial in read_recordings(Path("t.csv"), None)[0].trials
    ] == [
        ({"k": 1}, 0.002, {"watts": 20}),
        ({"k": 2}, 0.004, {}),
    ]


def test_seeds_that_meet_only_failures_score_nothing_and_end_no_other():
    Path("t.csv").write_text("k,time_ms\n0,1\n" + "".join(f"{k},\n" for k in range(1, 60)))
    done = aiotune(
        "replay", "t.csv", "--strategy", "random", "--seeds", 8, "--trials", 30, "--json"
    )
    assert {(run["trials"], run["fraction"]) for run in json.loads(done.stdout)} == {
        (30, 0),
        (30, 1),
    }


async def test_records_of_several_workloads_replay_together_or_one_by_one():
    sizes, space = [{"n": n} for n in (2, 3, 5)], at.Space({"k": range(1, 7)}, where="k <= n")
    live = at.Objective(lambda k, n: n / k, space, name="f", workloads=sizes, weight=[1, 2, 3])
    await at.tune(live, strategy="grid", records="r")
    task = at.Replay("r")
    found = [
        (each.workload, each.weight, each.config_count, each.optimum) for each in members(task)
    ]
    assert sorted(found, key=str) == [(sizes[0], 1, 2, 1), (sizes[1], 2, 3, 1), (sizes[2], 3, 5, 1)]
    result = await at.tune(task)
    assert [result["f", size].config for size in sizes] == [{"k": 2}, {"k": 3}, {"k": 5}]
    assert [member_for(task, {"n": 4}).admits({"k": k}) for k in (4, 5)] == [True, False]
    assert at.Replay("r", task="f (n=3)").config_count == 3
    assert [each.workload for each in members(at.Replay("r", workloads=sizes[1:]))] == sizes[1:]
    with pytest.raises(at.InputError, match=r"No trial is recorded for \(n=4\), only for \(n="):
        at.Replay("r", workloads=[{"n": 4}])
