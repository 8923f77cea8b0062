"""Advice names what the user can write, for that kind of task and in its language."""

import json
import sys

import numpy as np
import pytest

import aiotune as at
from aiotune.cli.summary import summarise
from aiotune.tasks.files.reader import read_task_file
from tests.helpers import trial_at, write

SOURCE = "void f(float *y, float *x) { if (WAY != 1) *y = *x; if (WAY == 2) *x = 9; }"
QUICK = {"strategy": "grid", "confirm": False, "timing": at.Timing(repeat=1)}


def from_toml(text):
    (task,) = read_task_file(write("aiotune.toml", text)).tasks
    return task


async def test_a_kernels_failures_speak_python_or_toml_even_in_one_worker():
    in_file = from_toml(f"""
        name = "file"
        source = "{SOURCE}"
        function = "f"
        args = [{{ type = "float", shape = 1, role = "out" }}, {{ type = "float", shape = 1 }}]
        default = {{ WAY = 0 }}
        space.WAY = [0, 1, 2]
    """)
    args = at.out(1, "f4"), np.ones(1, "f4")
    in_python = at.CKernel(SOURCE, "f", {"WAY": range(3)}, args=args, default={"WAY": 0})
    results = await at.tune([in_file, in_python], **QUICK)
    for way in (1, 2):
        file, python = (trial_at(results[name], WAY=way).error for name in ("file", "f"))
        assert "role = " in file and "out()" not in file
        assert "inout()" in python and "role = " not in python


async def test_an_unchecked_task_is_told_what_it_lacks():
    run, space, default = [sys.executable, "-S", "-c", "{x}"], {"x": [1]}, {"x": 1}
    no_outputs = 'source = "void f(void) {}"\nfunction = "f"\nspace.x = [1]\ndefault.x = 1'
    tasks = {
        at.Command(run, space=space, name="a"): "give expect=, or output= and default=,",
        at.Command(run, space=space, default=default, name="b"): "give expect=, or output= (a",
        at.Function(lambda x: x, space, name="c"): "give reference= or default= to",
        at.Function(lambda x: None, space, default=default, name="d"): "return a result, or mark",
        from_toml(no_outputs): 'mark an argument with role = "out" or "inout" to',
    }
    result = await at.tune(list(tasks), **QUICK)
    lines = ["".join(text for text, _ in line) for line in summarise(list(tasks), result, 5, None)]
    said = [line.partition("unchecked: ")[2] for line in lines if "unchecked: " in line]
    assert all(map(str.startswith, said, tasks.values())) and len(said) == len(tasks)


def test_a_t1_file_is_advised_in_its_own_keys():
    write("kernel.cl", "__kernel void f() {}")
    kernel = {"Language": "OpenCL", "KernelName": "f", "KernelFile": "kernel.cl"}
    document = {
        "ConfigurationSpace": {"TuningParameters": [{"Name": "x", "Values": [1, 2]}]},
        "KernelSpecification": kernel | {"LocalSize": {"X": "1"}, "GlobalSize": {"X": "1"}},
    }
    (task,) = read_task_file(write("task.json", json.dumps(document))).tasks
    assert task.how_to_check() == "give ReferenceArguments or each parameter a Default"


@pytest.mark.parametrize(
    ("key", "advice"), [("metric = 'took'", "as in 'took"), ("env = 3", "must be a table")]
)
def test_a_task_file_is_not_told_to_write_python(key, advice):
    with pytest.raises(at.InputError, match=advice):
        from_toml(f'run = ["true"]\nspace.x = [1]\n{key}')
