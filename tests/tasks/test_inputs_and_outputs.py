"""A file that a function reads outdates its records, and one that it writes does not."""

import importlib
import sys
from pathlib import Path

import pytest

from aiotune.tasks.dependencies.value_walk import ValueWalk
from aiotune.tasks.fingerprint import digest
from tests.helpers import WINDOWS

IMPORTS = "import cProfile, io, platform, sqlite3, subprocess, threading, pathlib\n"
WRITE = "def write(path): open(path, 'w')\n"
BOTH = "def both(data, log): return open(data), open(log, 'a')\n"

# Each is what a module defines, and the body of its `cost(pool)`. The file is `d/a.c`.
READERS = {
    "items as keywords": (BOTH + "PATHS = {'data': 'd/a.c', 'log': 'out'}", "both(**PATHS)"),
    "unpacked arguments": ("def read(n, path): open(path)\nARGS = 1, 'd/a.c'", "read(*ARGS)"),
    "assigned with an output": ("", "data, log = 'd/a.c', 'out'; open(data), open(log, 'w')"),
    "own function called open": ("class C:\n def open(self): pass", "C().open(), open('d/a.c')"),
    "own function called load": ("import numpy\ndef load(): pass", "load(), numpy.load('d/a.c')"),
    "property": (
        "class C:\n @property\n def path(self): return pathlib.Path('d') / 'a.c'",
        "C().path.read_text()",
    ),
    "after platform.system": ("def read(): open('d/a.txt')", "platform.system(), read()"),
}
WRITERS = {
    "unpacked arguments": ("ARGS = 'd/a.c', 'a'", "open(*ARGS)"),
    "unpacked keywords": ("OPTIONS = {'mode': 'a'}", "open('d/a.c', **OPTIONS)"),
    "mode beside keywords": ("OPTIONS = {'newline': ''}", "open('d/a.c', 'a', **OPTIONS)"),
    "wrapper": ("def log(*args, **options): open(*args, **options)", "log('d/a.c', 'a')"),
    "thread": (WRITE, "threading.Thread(target=write, args=('d/a.c',))"),
    "pool": (WRITE, "pool.submit(write, 'd/a.c')"),
    "query in a variable": ("ADD = 'INSERT INTO t'", "sqlite3.connect('d/a.c').execute(ADD)"),
    "generated source": ("", "subprocess.run('generate > d/a.c', shell=True)"),
    "raw file": ("", "io.FileIO('d/a.c', 'w')"),
    "profile": ("", "cProfile.run('pass', 'd/a.prof')"),
    "open log": ("LOG = open('out', 'a')\nLOG.close()", "LOG.write('')"),
}


@pytest.fixture
def load(monkeypatch):
    def load(definitions, body):
        Path("subject.py").write_text(f"{IMPORTS}{definitions}\ndef cost(pool): {body}\n")
        monkeypatch.syspath_prepend(Path.cwd())
        return importlib.import_module("subject").cost

    Path("d").mkdir()
    yield load
    sys.modules.pop("subject", None)


def digest_with(cost, content):
    for name in ("a.c", "a.txt", "a.prof"):
        Path("d", name).write_text(content)
    return digest(cost)


@pytest.mark.parametrize("name", READERS)
def test_an_edited_input_changes_the_digest(load, name):
    cost = load(*READERS[name])
    assert digest_with(cost, "1") == digest_with(cost, "1") != digest_with(cost, "2")


@pytest.mark.parametrize("name", WRITERS)
def test_an_output_leaves_the_digest_of_the_release(load, name):
    cost = load(*WRITERS[name])
    assert digest_with(cost, "1") == ValueWalk().add(cost).hexdigest()


@pytest.mark.skipif(WINDOWS, reason="Links need a privilege there.")
def test_a_recursive_pattern_ends_where_links_lead_in_a_circle(load):
    for name in ("up", "back"):
        Path("d", name).symlink_to("..")
    cost = load("", "[path.read_text() for path in pathlib.Path().rglob('*.txt')]")
    assert digest_with(cost, "1") != digest_with(cost, "2")


@pytest.mark.parametrize(
    ("name", "text", "counts"),
    [
        ("log", "a line of another program's", False),
        ("server.log", "a line of another program's", False),
        ("phase", "1", False),
        ("corpus", "words that are to be compressed", True),
        ("scale.txt", "1", True),
    ],
)
def test_logs_and_flags_that_others_write_do_not_count(load, name, text, counts):
    cost = load("", f"open({name!r}).read()")
    Path(name).write_text(text)
    before = digest(cost)
    Path(name).write_text(f"{text}!")
    assert (digest(cost) != before) == counts
