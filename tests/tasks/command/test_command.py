"""`Command`: its placeholders, its files, its metrics, its checks, and how programs are run."""

import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.core.trial import Failure
from aiotune.tasks.command import program
from aiotune.tasks.command.builder import Placeholders
from aiotune.tasks.command.output_parser import OutputCheck, OutputParser
from tests import kinds
from tests.helpers import (
    ROOT,
    WINDOWS,
    SharedLog,
    is_alive,
    run_shown_command,
    statuses,
    trial_at,
    tune_one,
    wait_until,
    write,
)

PYTHON = [sys._base_executable, "-S"]  # On Windows, an environment's own is only a launcher.
ONCE = {"timing": at.Timing(repeat=1), "confirm": False}


def script(code, *words):
    return [*PYTHON, write("main.py", code).name, *words]


async def test_a_value_is_one_argument_and_reaches_variables_and_templates(tmp_path):
    code = """
        import json, os, sys
        seen = [sys.argv[2:], os.environ.get("TEXT"), open("sub/made.json").read()]
        print(json.dumps(seen), file=open(sys.argv[1], "a"))
    """
    values = ["a b", "; touch hacked $(touch hacked) `x` \"'", "", "{tile}", None]
    words = "{text}", "--tile={tile}", "{tile[1]}", "{on}", '{"k": {{on}}}', "${HOME}", 3
    task = at.Command(
        script(code, tmp_path / "seen", *words),
        space={"text": values, "tile": [(2, 8)], "on": [True]},
        env={"TEXT": "<{text}>"},
        templates={"sub/made.json": '{"a": {"b": {on}}, "c": {x}}'},
    )
    await tune_one(task, **ONCE)
    rest = ["--tile=2,8", "8", "true", '{"k": {on}}', "${HOME}", "3"]
    made = '{"a": {"b": true}, "c": {x}}'
    expected = [[[text, *rest], f"<{text}>", made] for text in values[:-1]] + [[rest, None, made]]
    seen = [json.loads(line) for line in SharedLog(tmp_path / "seen").lines()]
    assert sorted(seen, key=str) == sorted(expected, key=str)
    assert [path.name for path in Path().iterdir()] == ["main.py"]


async def test_each_candidate_builds_in_its_own_copy_of_the_files():
    Path("data").mkdir()
    write("data/base.txt", "100")
    write("size.txt.in", "{size}")
    write("product", "mine")
    write(
        "make.py",
        "print(open('data/base.txt').read(), open('size.txt').read(), file=open('sum', 'x'))",
    )
    build = [[*PYTHON, "make.py"], [*PYTHON, "-c", "import os; os.replace('sum', 'product')"]]
    code = "import sys; print('sum', sum(map(int, open(sys.argv[1]).read().split())))"
    options = {"files": "data", "templates": ["size.txt.in"], "noisy": False, "maximize": True}
    task = at.Command(script(code, "product"), build, {"size": [1, 2, 3]}, r"sum (\d+)", **options)
    result = await tune_one(task, records="r")
    assert sorted((trial.cost, trial.samples) for trial in result.trials) == [
        (101, 1),
        (102, 1),
        (103, 1),
    ]
    assert (result.name, result.config, Path("product").read_text()) == (
        "main",
        {"size": 3},
        "mine",
    )
    assert Path("data/base.txt").absolute() in task.files()
    write("data/base.txt", "200")
    assert (await tune_one(task, records="r")).cost == 203


async def test_an_options_file_is_copied_and_an_unlisted_module_is_explained():
    write("input.txt", "7")
    write("sibling.py", "")
    code = "import sys; __import__(sys.argv[2]); print(open(sys.argv[1][5:]).read())"
    space = {"module": ["os", "sibling"]}
    task = at.Command(script(code, "--in=input.txt", "{module}"), None, space, "(7)", noisy=False)
    result = await tune_one(task)
    assert result.cost == 7
    assert "list what it needs in files=" in trial_at(result, module="sibling").error


@pytest.mark.skipif(WINDOWS, reason="it needs sh")
async def test_venvs_scripts_and_the_json_that_real_programs_print():
    Path("env/bin").mkdir(parents=True)
    write("env/pyvenv.cfg", "4")
    write("env/bin/show", '#!/bin/sh\ncat "$(dirname "$0")/../pyvenv.cfg"').chmod(0o755)
    write("in 1.txt", "1"), write("in 2.txt", "2"), write("run.in", "#!/bin/sh\necho {x}")
    three, digit = {"x": [3]}, {"metric": r"(\d)", "noisy": False}
    report = """echo 'got {"fine": true, "loss": NaN, "runs": [{"ms": 5}], "all": [1]}'"""
    as_json = {"space": three, "metric": "json", "noisy": False}
    tasks = {
        "files": at.Command(["cat", "in {n}.txt"], None, {"n": ["1", "2"]}, name="files", **digit),
        "venv": at.Command(["env/bin/show"], None, three, name="venv", **digit),
        "run": at.Command(["./run"], None, three, templates={"run": "run.in"}, **digit),
        "echo": at.Command(["echo", "{cost}", "6"], None, {"cost": [1]}, **digit),
        "ms": at.Command(["sh", "-c", report], objective="runs_0_ms * fine", name="ms", **as_json),
        "nan": at.Command(["sh", "-c", report], objective="loss", name="nan", **as_json),
        "only": at.Command(["echo", ' {"ok": true, "ms": 7}'], name="only", **as_json),
    }
    expected = {"files": 1, "venv": 4, "run": 3, "echo": 6, "ms": 5, "nan": None, "only": 7}
    if sys.platform == "linux":
        tidy = "trap '' TERM; trap 'kill 0' EXIT; echo 8"
        tasks["sh"], expected["sh"] = at.Command(["sh", "-c", tidy], None, three, **digit), 8
    result = await at.tune([*tasks.values()], strategy="grid", workers=1)
    assert {name: tuned.cost for name, tuned in result.items()} == expected
    assert result["nan"].trials[0].error == "metric loss returned nan, not a finite number"
    before = tasks["files"].plan().fingerprint
    write("in 2.txt", "0")
    assert tasks["files"].plan().fingerprint != before


@pytest.mark.skipif(WINDOWS, reason="its pipes always block")
def test_output_is_kept_from_a_pipe_that_was_left_full_and_not_blocking(monkeypatch):
    read = os.read
    monkeypatch.setattr(os, "read", lambda *words: time.sleep(0.05) or read(*words))
    written = 0
    with program._Capture() as capture, contextlib.suppress(BlockingIOError):
        os.set_blocking(capture.write_end, False)
        while True:
            written += os.write(capture.write_end, b"x" * 4096)
    assert capture.content == b"x" * written


async def test_equal_builds_run_once_unless_their_commands_differ():
    write("limit.h", "#define LIMIT 0\n")
    task = kinds.command({"WAY": [0, "0+0"]}, '#include "limit.h"')
    assert sorted(trial.samples for trial in (await tune_one(task, **ONCE)).trials) == [0, 1]
    before = task.plan().fingerprint
    write("limit.h", "#define LIMIT 1\n")
    assert task.plan().fingerprint != before

    build = [*PYTHON, "-c", "open('built', 'w')"]
    task = at.Command([*PYTHON, "-c", "print({x})"], build, {"x": [1, 2]}, r"(\d)")
    assert sorted(trial.cost for trial in (await tune_one(task, **ONCE)).trials) == [1, 2]


def test_a_log_or_the_records_change_no_fingerprint(tmp_path):
    task = at.Command(script("pass", tmp_path / "log", "{x}"), space={"x": [1]}, files=".")
    before = task.plan().fingerprint
    write(tmp_path / "log", "a line")
    write("run.jsonl", '{"device": "a", "fingerprint": {}}\n')
    assert task.plan().fingerprint == before


async def test_json_gives_metrics_and_a_file_is_checked_against_the_defaults():
    code = """
        import json, sys
        x = int(sys.argv[1])
        if x != 4:
            open("out.csv", "w").write(f"a,{1 + x * 1e-6 + (x == 3)}")
        print("{starting")
        print(json.dumps({"x": x, "run": {"ms": 10 - x}, "size": x, "note": "text"}, indent=1))
    """
    task = at.Command(
        script(code, "{x}"),
        space={"x": [0, 1, 2, 3, 4]},
        metric="json",
        objective="run_ms",
        limits="size != 2",
        output="out.csv",
        default={"x": 0},
        rtol=1e-4,
        noisy=False,
    )
    result = await tune_one(task)
    assert statuses(result, "x") == {
        0: "ok",
        1: "ok",
        2: "invalid",
        3: "wrong_answer",
        4: "wrong_answer",
    }
    assert (result.cost, result.metrics.keys()) == (9, {"run_ms", "size", "time"})
    assert "it wrote no out.csv" in trial_at(result, x=4).error


async def test_programs_that_fail_flood_read_or_take_memory():
    code = """
        import sys, time
        way = sys.argv[1]
        if way == "fail":
            sys.exit("my reason")
        if way == "flood":
            sys.stdout.buffer.write(bytes(range(256)) * 160_000)
        held = [b"x" * 10_000_000 for _ in range({"hog": 60, "some": 6}.get(way, 0))]
        time.sleep(45 * (way == "hog"))
        if way != "mute":
            print("\\ncost", "nan" if way == "nan" else 1 + len(sys.stdin.read()))
    """
    space = {"way": ["fail", "flood", "hog", "mute", "nan", "some", "fine"]}
    task = at.Command(script(code, "{way}"), None, space, r"cost (\S+)", metrics=["memory"])
    result = await tune_one(task, memory_limit="400MB", **ONCE)
    errors = {trial.config["way"]: f"{trial.status}: {trial.error}" for trial in result.trials}
    assert re.match(r"run_error: python\S* exited with status 1\nmy reason", errors["fail"])
    assert re.match("crashed: .*the limit set by memory_limit", errors["hog"])
    assert errors["mute"].startswith("run_error: it printed nothing that matches")
    assert errors["nan"] == "run_error: metric returned nan, not a finite number"
    assert [trial_at(result, way=way).cost for way in ("flood", "fine")] == [1, 1]
    some, fine = (trial_at(result, way=way).metrics["memory"] for way in ("some", "fine"))
    assert 50e6 < some - fine < 75e6


async def test_strays_of_a_build_or_a_run_do_not_outlive_their_candidate(tmp_path, tree):
    shared_log = SharedLog(tmp_path / "pids")
    code = f"import sys; sys.path[:0] = [{str(ROOT)!r}]; import tests.helpers as h"
    leave = [sys.executable, "-c", f"{code}; h.leave_strays(h.SharedLog({shared_log.path!r}))"]
    async with at.Engine() as engine:
        task = at.Command([*leave, "{x}"], leave, {"x": [1]}, name="t")
        assert (await engine.start(task, strategy="grid", **ONCE).result())["t"].config == {"x": 1}
        assert len(shared_log.lines()) == 6
        wait_until(lambda: not any(map(is_alive, shared_log.lines())))


@pytest.mark.skipif(WINDOWS, reason="it needs false")
async def test_a_failing_build_is_explained_and_can_be_repeated():
    with pytest.raises(at.TuningError, match="false exited with status 1") as caught:
        await tune_one(at.Command(["./a.out"], ["false", "-O{x}"], {"x": [1]}))
    assert "The command was: false -O1" in run_shown_command(caught.value).stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"run": "prog --x {x}"}, r"no shell reads it: write run=\['prog', '--x', '{x}'\]"),
        ({"run": []}, "not empty"),
        ({"run": ["prog", None]}, "a string, a number or a Path"),
        ({"run": ["prog", "{X}"]}, "{X} names no knob. Did you mean 'x'"),
        ({"run": ["no-such-program"]}, "'no-such-program' was not found"),
        ({"run": ["./absent"]}, "'./absent' was not found"),
        ({"space": None}, "needs space="),
        ({"env": {"A=B": "1"}}, "cannot be the name"),
        ({"metric": r"\d+"}, "a group around the number"),
        ({"metric": "("}, "no regular expression"),
        ({"maximize": True}, "maximize needs"),
        ({"objective": "speed"}, "'speed', which is no metric"),
        ({"output": "out"}, "needs expect= or default="),
        ({"output": "../out", "expect": ""}, "inside the candidate's folder"),
        ({"templates": {"/etc/made": ""}}, "inside the candidate's folder"),
        ({"files": ["*.none"]}, "does not exist"),
        ({"expect": 42}, "expect is the right output"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(at.InputError, match=words):
        at.Command(**{"run": [*PYTHON, "{x}"], "space": {"x": [1]}} | options).plan()


def test_a_knob_that_nothing_holds_is_noted():
    plan = at.Command([*PYTHON, "{x}"], space={"x": [1], "my-y": [1]}).plan()
    assert plan.notes == ("no argument, variable or template holds {my-y}.",)


@given(st.text("{}[]ab0 $\\"), st.text())
def test_a_value_is_put_in_as_it_is_and_other_text_stays(text, value):
    placeholders = Placeholders(["knob"])
    assert placeholders.fill(f"{text} {{knob}} {text}", {"knob": value}) == f"{text} {value} {text}"


@given(st.text('{}[]":,\n 1a'))
def test_the_last_json_object_is_found_after_any_text(text):
    printed = f'{text}\n{{"a": 1}}\n{{"a": 2}}\ndone'
    assert OutputParser(None).read(printed, "") == {"a": 2}
    assert OutputParser(None).without_metrics(printed) == f'{text}\n{{"a": 1}}\ndone'


def test_a_pattern_takes_its_last_match_and_its_named_groups():
    parser = OutputParser(re.compile(r"took (\S+) s|size (?P<size>\d+)"))
    printed = "took 1 s\nanswer\nit took 2e-3 s, so\nsize 5"
    assert parser.read(printed, "took 9 s") == {"cost": 0.002, "size": 5}
    assert parser.read("", "took 9 s") == {"cost": 9}
    assert parser.without_metrics(printed) == "answer\n"


@pytest.mark.parametrize(
    ("got", "expected", "rtol", "detail"),
    [
        (b"a  1.0\r\n", b"a 1.0", 0, None),
        (b"[1.00001, 2]", b"[1, 2]", 1e-4, None),
        (b"a\n1.00001", b"a 1", 0, "Line 2 has '1.00001' where '1' should be"),
        (b"1", b"inf", 1, "Line 1 has '1'"),
        (b"a", b"a b", 0, "It ends where 'b' should be"),
        (b"\0 1", b"\0  1", 0, "differ from byte 2 on"),
        (b"yes", lambda text: text == "no", 0, "expect refuses 'yes'"),
    ],
)
def test_outputs_are_compared_by_word_or_by_byte(got, expected, rtol, detail):
    if detail is None:
        assert OutputCheck(expected, rtol, 0).check(got) is None
    else:
        with pytest.raises(Failure, match=detail):
            OutputCheck(expected, rtol, 0).check(got)


def test_a_program_is_never_taken_from_the_working_folder(tmp_path):
    name = "solver.exe" if WINDOWS else "solver"
    Path(name).touch(0o755)
    assert program.locate("solver", str(tmp_path)) is None
    (tmp_path / name).touch(0o755)
    assert Path(program.locate("solver", str(tmp_path))) == tmp_path / name


@pytest.mark.skipif(WINDOWS, reason="needs #! lines")
@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("#!/bin/sh\r\n", "utf-8", "ends in a carriage return"),
        ("#!/usr/bin/env sh\r\n", "utf-8", "ends in a carriage return"),
        ("#!/bin/sh\n", "utf-8-sig", "a byte order mark"),
        ("#!/bin/sh\r\n", "utf-16", "a byte order mark"),
    ],
)
async def test_a_script_that_was_saved_on_windows_says_why_it_cannot_start(text, encoding, cause):
    Path("run.sh").write_bytes(f"{text}echo 1".encode(encoding))
    Path("run.sh").chmod(0o755)
    with pytest.raises(at.TuningError, match=cause) as raised:
        await tune_one(at.Command(["./run.sh", "{k}"], space={"k": [1]}), **ONCE)
    assert "files=" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_an_expected_file_may_be_in_any_usual_encoding(encoding):
    Path("right.txt").write_bytes("café 1\r\n".encode(encoding))
    code = r"import sys; sys.stdout.buffer.write(f'caf\xe9 {sys.argv[1]}\n'.encode())"
    task = at.Command(script(code, "{k}"), space={"k": [1, 2]}, expect=Path("right.txt"))
    assert statuses(await tune_one(task, **ONCE), "k") == {1: "ok", 2: "wrong_answer"}
