"""TOML task files, and `aiotune init`."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.cli import main
from aiotune.tasks.files import syntax
from aiotune.tasks.files.located_value import TaskDocument
from aiotune.tasks.files.reader import read_document, read_task_file
from tests.helpers import ROOT, aiotune, statuses, tune_one, write

FIXTURES = ROOT / "tests" / "fixtures" / "task-files"
AXPY = (FIXTURES / "axpy.toml").read_text()


def read(text):
    return read_document(TaskDocument(FIXTURES / "my.toml", text))


def test_the_starter_tunes_with_no_arguments_and_is_never_overwritten():
    assert "aiotune init" in aiotune("tune").stderr
    assert aiotune("init").returncode == 0
    (tuned,) = json.loads(aiotune("tune", "--json").stdout)
    assert (tuned["name"], tuned["check"], tuned["trials"]) == ("transpose", "reference", 20)
    Path("aiotune.toml").unlink()
    write("kernel.c", "mine")
    assert main(["init"]) == 2
    assert (Path("kernel.c").read_text(), Path("aiotune.toml").exists()) == ("mine", False)


@pytest.mark.parametrize(
    ("kind", "made"), [("opencl", at.OpenCLKernel), ("cuda", at.CudaKernel), ("", at.Command)]
)
def test_the_other_starters_and_a_machine_with_no_compiler(kind, made, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["init", "new/café", *(["--kind", kind] if kind else [])]) == 0
    (task,) = read_task_file(Path("new/café/aiotune.toml")).tasks
    assert type(task) is made


def test_a_budget_in_the_flags_replaces_that_of_the_file():
    main(["init", "elsewhere", "--kind", "command"])
    file = Path("elsewhere/aiotune.toml")
    write(file, file.read_text().replace("trials = 20", "trials = 1").replace("1, 10", "6, 7"))
    (tuned,) = json.loads(aiotune("tune", "elsewhere", "--seconds", "60", "--json").stdout)
    assert tuned["trials"] == 4 and 100_000 < tuned["cost"] < 500_000


def test_several_c_tasks_are_tuned_and_checked():
    small, large = json.loads(aiotune("tune", FIXTURES / "axpy.toml", "--json").stdout)
    assert (small["workload"], small["trials"], large["trials"]) == ({"n": 64}, 3, 4)
    records = [
        json.loads(line)
        for path in Path("tuning").glob("*.jsonl")
        for line in path.read_text().splitlines()
    ]
    found = {(line["config"]["WAY"], line["status"]) for line in records if "status" in line}
    assert found == {(0, "ok"), (1, "ok"), (2, "wrong_answer")}
    again = aiotune("tune", FIXTURES / "axpy.toml")
    assert "Measured 0 configs" in again.stdout


@pytest.mark.parametrize("flags", [r'["-I.\include"]', r"'-O1 -I.\include'"])
async def test_data_files_and_windows_paths_from_another_folder(flags):
    home = Path("my kernels é")
    (home / "test").mkdir(parents=True)
    (home / "include").mkdir()
    write(home / "include/by.h", "#define BY 2")
    source = '#include "by.h"\nvoid f(short *y, const int *x) { y[0] = x[1] * BY + WAY; }'
    write(home / "test/new.c", source)
    np.save(home / "test/x.npy", np.array([5, 21], np.int32))
    np.array([42], np.int16).tofile(home / "test/y.bin")
    text = r"""
        source = ".\test\new.c"
        function = "f"
        flags = FLAGS
        args = [{ type = "int16", shape = 1, role = "out" }, { file = 'test\x.npy' }]
        reference = { file = "test\\y.bin" }
        space.WAY = [0, 1]
    """
    (task,) = read_task_file(write(home / "task.toml", text.replace("FLAGS", flags))).tasks
    assert statuses(await tune_one(task, confirm=False), "WAY") == {0: "ok", 1: "wrong_answer"}


def test_commands_and_devices_get_their_keywords():
    command, kernel = read_task_file(FIXTURES / "others.toml").tasks
    assert (command.maximize, command.default) == (True, {"way": 0, "flag": None})
    assert {path.name for path in command.files()} == {"axpy.c", "shift.cl"}
    assert (type(kernel), kernel.name) == (at.CudaKernel, "fill")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["task.TOML", "task.toml.txt"])
def test_as_windows_saves_it(encoding, name, capsys):
    shutil.copy(FIXTURES / "axpy.c", ".")
    text = AXPY.replace("small", "pétit").replace('= "2 * n"', '=\xa0"2\xa0* n"')
    Path(name).write_text(text, encoding, newline="\r\n")
    assert main(["tasks", name, "--json"]) == 0
    listed = [(task["name"], task["flops"]) for task in json.loads(capsys.readouterr().out)]
    assert listed == [("pétit", 128), ("large", 192)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("function =", "fucntion =", "Did you mean 'function'"),
        ("trials = 50", "trails = 50", "Did you mean 'trials'"),
        ("trials = 50", "trials = -1", "trials must be a whole number"),
        ("weight = 2", "wieght = 2", "Did you mean 'weight'"),
        ("weight = 2", "block = 2", "block is for a task of kind cuda"),
        ("weight = 2", "metrics = [{}]", "metrics is a list of names"),
        ("weight = 2", 'weight = "2**4000"', "must be a number"),
        ("range = [", "rnage = [", "Did you mean 'range'"),
        ('"double"', '"duoble"', "Did you mean 'double'"),
        ('"axpy.c"', '"axpi.c"', "Did you mean 'axpy.c'"),
        ('"axpy.c"', '"a\\u0000.c"', "must be text"),
        ('"axpy.c"', "axpy.c", "stand in quotes"),
        ("n % TILE", "n % TIEL", "Did you mean 'TILE'"),
        ("n % TILE", "9**9**9 % TILE", "4096 bits"),
        ("range(3)", "range(10**12)", "at most 1,000,000 values"),
        ("range(3)", "[]", "no values"),
        ("a * x", "a * xx", "Did you mean 'x'"),
        (', "sum(x)"', "", "1 answer"),
        ("shape = 4", 'shape = "10**12"', "at most 64 GB"),
        ("shape = 4", "shape = 1.5", "whole number"),
        ("fill = 0 ", "fill = 0.5 ", "does not fit the type int32"),
        ("{ WAY = 0 }", "{ WAY = 1 }", "gives no value for TILE"),
        ("{ WAY = 0 }", "{ WYA = 0 }", "Did you mean 'WAY'"),
        ("{ n = 96 }", "{ n = 1979-05-27 }", "not a JSON value"),
        ("{ n = 96 }", "{ n = 0x" + "f" * 9999 + " }", "over 200 characters"),
        ("where =", "space.where =", "Move it above"),
        ("where =", 'space.flops = "n"\nwhere =', "If it is the task's flops, move it above"),
    ],
    ids=lambda word: word[:20],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    line = AXPY[: AXPY.index(old)].count("\n") + 1
    with pytest.raises(at.InputError, match=rf"my\.toml, line {line}: .*{message}"):
        read(AXPY.replace(old, new, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no task in it"),
        ("task = []", "nothing to tune"),
        ("[space]\na = [1]", "needs `source`"),
        ("run = 'a b'\nspace.a = [1]", "a list of arguments"),
        ("run = ['a']\nspace.a = [1]\n[[task]]\n[[task]]", "line 4: Duplicate task name"),
        ("a = " + "[" * 5000, "nested more than 64"),
        ("a = " + "[" * 99 + "]" * 99, "nested more than 64"),
        ("a" + " . 'a'" * 50_000 + " = 1", "nested more than 64"),
        ("[[task]]\n" * 257, "at most 256 tasks"),
        (f"space.a = {[*range(9999)]}\n" + "[[task]]\n" * 99, "keys that tasks share"),
        ("#" * (1 << 20) + "\n", "more than 1 MB"),
    ],
    ids=lambda word: word[:20],
)
def test_files_that_are_refused_whole(text, message):
    with pytest.raises(at.InputError, match=message):
        read_task_file(write("task.toml", text))


def leaves(value, outer=()):
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    for key, part in parts:
        path = (*outer, key)
        yield from leaves(part, path) if isinstance(part, dict | list) else [(path, part)]


def test_every_value_is_found_on_its_line():
    text = '''a = 1 # [b]
        "c.d" . 'e' = [ # ]
            3, [3], { f.g = 3 },
            4,
        ]
        h = """
        [i] \\""" """
        [[j]]
        [[j.k]]
        l = 10
        [[j]]
        [[j.k]]
        [[j.k]]
        l = [14]
        [j.m]
        when = 07:32:00
        n = +17
    '''
    paths = [path for path, value in leaves(tomllib.loads(text)) if type(value) is int]
    assert [syntax.line_of(text, path) for path in paths] == [1, 3, 3, 3, 4, 10, 14, 17]


@given(st.integers(0, len(AXPY)), st.integers(0, 9), st.text("[]{}=,.\"'\\#\n 09an", max_size=3))
def test_a_damaged_file_is_read_or_refused_with_its_name(start, length, text):
    try:
        assert read(AXPY[:start] + text + AXPY[start + length :]).tasks
    except at.InputError as error:
        assert "my.toml" in str(error)  # noqa: PT017


def test_the_manuals_examples_are_read():
    page = (ROOT / "docs/task-files.md").read_text("utf-8")
    kernel, commands, knobs = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    write("matmul.c", "void matmul();")
    texts = (kernel, commands, f"run = ['program']\n{knobs}")
    tasks = [task for text in texts for task in read_task_file(write("a.toml", text)).tasks]
    assert [task.space.size for task in tasks] == [60, 10, 10, 34 * 4]


@pytest.mark.parametrize(
    ("kind", "ends", "is_constant"),
    [
        ("int32", [0, 1], True),
        ("bool", [0, 1], True),
        ("uint8", [0, 2], False),
        ("float", [0, 1], False),
    ],
)
def test_a_range_of_one_whole_number_gets_one_warning(caplog, kind, ends, is_constant):
    text = f"""source = "axpy.c"
        function = "axpy"
        args = [{{ type = "{kind}", shape = "n", range = {ends} }}]
        workloads = [{{ n = 64 }}, {{ n = 128 }}]
        space.TILE = [1]"""
    read(text)
    warning = "line 3: a range leaves out its top, so every element of this array is 0. For 0 and 1"
    assert caplog.text.count(warning) == is_constant
