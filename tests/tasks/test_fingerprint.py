import functools
import importlib
import os
import re
from collections import Counter

import numpy as np
import pytest

from aiotune.tasks.fingerprint import digest
from aiotune.tasks.released_names import RELEASED_NAMES
from tests.helpers import ROOT, python, write

PROGRAM = """
import dataclasses, functools, re
import numpy as np
import helper
from aiotune.tasks.fingerprint import digest

NAMES = {"a", "b", "c", "d"}
TABLE = np.arange(6)

@dataclasses.dataclass
class Scale:
    by: float
    def __call__(self, x): return x * self.by

@functools.cache
def inner(x): return x + 1

def make(offset):
    scale, pattern = Scale(2.0), re.compile("x+")
    def cost(x, bias=0):
        return scale(inner(x)) + offset + TABLE[x] + helper.extra(x) + (pattern in NAMES)
    return cost

print(digest(make(3)))
"""


def digest_in_new_process(program, helper="def extra(x): return 0", name="main.py", seed="1"):
    write("helper.py", helper)
    done = python("-B", write(name, program), env=os.environ | {"PYTHONHASHSEED": seed})
    assert done.stderr == ""
    return done.stdout


def test_the_same_code_has_one_digest_wherever_and_however_it_runs():
    moved = "# A comment.\n\n" + PROGRAM.replace("print(", "make(3)(1); UNUSED = 5\nprint(")
    assert digest_in_new_process(PROGRAM) == digest_in_new_process(moved, name="b.py", seed="2")


def test_a_change_to_anything_that_a_function_uses_changes_its_digest():
    edits = [
        ("make(3)", "make(4)"),
        ("x + 1", "x + 2"),
        ("x * self.by", "x / self.by"),
        ("Scale(2.0)", "Scale(2.5)"),
        ("arange(6)", "arange(1, 7)"),
        ("bias=0", "bias=1"),
        ('"d"', '"e"'),
        ("x+", "y+"),
    ]
    digests = [digest_in_new_process(PROGRAM.replace(old, new)) for old, new in edits]
    digests.append(digest_in_new_process(PROGRAM, helper="def extra(x): return 1"))
    digests.append(digest_in_new_process(PROGRAM))
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, 1.0),
        (1, True),
        ([[1], 2], [1, [2]]),
        (["ab", "c"], ["a", "bc"]),
        (np.zeros(4, "f4"), np.zeros(4, "i4")),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (functools.partial(max, 1), functools.partial(max, 2)),
        (np.sum, np.prod),
        (np.add, np.subtract),
    ],
)
def test_values_that_differ(first, second):
    assert digest(first) != digest(second)


def test_cycles_and_deep_nesting_end():
    cycle, deep = [], []
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]
    assert digest(cycle) != digest(deep)


def test_each_released_name_belongs_to_exactly_one_definition():
    """A namesake would get the same digest, and a stale key would outdate users' records."""
    package = ROOT / "aiotune"
    internal = {package / "models" / name for name in ("backend", "graph", "importers", "kernels")}
    files = [path for path in package.rglob("*.py") if internal.isdisjoint(path.parents)]
    files.append(package / "models" / "kernels" / "template.py")
    definition = re.compile(r"^(?:class|def|async def) (\w+)", re.MULTILINE)
    counts = Counter(name for path in files for name in definition.findall(path.read_text("utf-8")))
    assert not {name for name in RELEASED_NAMES if counts[name] != 1}


@pytest.mark.parametrize(
    ("package", "in_version_0_1"),
    [
        ("aiotune", "6b2f654981ae2797"),
        ("aiotune.models", "ff6f9c6430117ad6"),
        ("aiotune.web", "404c514365d6047c"),
    ],
)
def test_public_names_keep_their_released_digests(package, in_version_0_1):
    if package == "aiotune.web":
        pytest.importorskip("fastapi")
    module = importlib.import_module(package)
    names = sorted(RELEASED_NAMES.keys() & module.__all__)
    assert digest([digest(getattr(module, name)) for name in names]) == in_version_0_1
