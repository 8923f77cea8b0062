"""T1 files, the format that Kernel Tuner and KTT share."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import aiotune as at
from aiotune.cli import main
from aiotune.tasks.files.located_value import TaskDocument
from aiotune.tasks.files.reader import read_document, read_task_file
from tests import kinds
from tests.helpers import ROOT, statuses, tune_one, write

FIXTURES = ROOT / "tests" / "fixtures" / "task-files"
SHIFT = (FIXTURES / "shift.json").read_text()


def read(text):
    return read_document(TaskDocument(FIXTURES / "my.json", text))


@pytest.mark.parametrize("size", ["[1000]", "[1e3]", '["1000"]'])
def test_the_space_the_default_and_the_budget(size):
    task_file = read(SHIFT.replace("[1000]", size))
    (task,) = task_file.tasks
    configs = [(config["block_size_x"], config["items"]) for config in task.space]
    assert configs == [(16, 1), (16, 2), (16, 4), (32, 2)]
    assert task.default == {"block_size_x": 16, "items": 1, "loop_unroll_factor": 0}
    assert (task.name, task.workload) == ("shift", {"problem_size": [1000]})
    assert task_file.options == {"strategy": "grid", "seconds": 100, "trials": 4}


async def test_an_opencl_kernel_is_run_and_checked():
    kinds.require_pocl()
    (task,) = read(SHIFT.replace("[1] + list(range(2, 5, 2))", "[1, 4]")).tasks
    assert statuses(await tune_one(task, confirm=False), "items") == {1: "ok", 4: "wrong_answer"}


async def test_a_cuda_kernel_is_compiled_and_launched(monkeypatch):
    kinds.use_fake_gpus(monkeypatch)
    task_file = read_task_file(FIXTURES / "smooth.json")
    default, strategy = task_file.notes
    assert "not among its values" in default and "MCMC" in strategy
    result = await tune_one(task_file.tasks[0], confirm=False)
    assert statuses(result, "loop_unroll_factor_k") == {0: "ok", 3: "ok"}


@pytest.mark.parametrize(
    ("language", "style", "problem", "grid"),
    [
        ("OpenCL", "OpenCL", True, 32),
        ("OpenCL", "OpenCL", False, 32),
        ("OpenCL", "CUDA", False, 512),
        ("CUDA", "OpenCL", False, 32),
        ("CUDA", "CUDA", False, 512),
    ],
)
def test_global_size_counts_threads_or_blocks(language, style, problem, grid):
    document = json.loads(SHIFT.replace("ProblemSize[0]", "1000"))
    document["KernelSpecification"] |= {"Language": language, "GlobalSizeType": style}
    document["KernelSpecification"]["ProblemSize"] = 1000 if problem else None
    (task,) = read(json.dumps(document)).tasks
    launch = task._geometry.launch({"block_size_x": 16, "items": 2})
    assert (launch.grid, launch.block, sum(launch.shared)) == ([grid, 1, 1], [16, 1, 1], 64)


@pytest.mark.parametrize("name", ["problem.json", "problem", "problem.txt", "problem.json.gz"])
def test_it_is_told_by_content_however_it_was_saved(name, capsys):
    Path("noyaux é").mkdir()
    shutil.copy(FIXTURES / "shift.cl", "noyaux é/top.cl")
    text = "// Mine\n" + SHIFT.replace("shift.cl", r".\noyaux é\top.cl").replace("1.0}]", "1.0},]")
    data = text.replace("\n", "\r\n").encode("utf-16")
    Path(name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    assert main(["tasks", name, "--json"]) == 0
    printed = capsys.readouterr()
    assert (json.loads(printed.out)[0]["name"], printed.err) == ("shift", "")


def test_without_its_kernel_it_is_listed_but_not_tuned(capsys):
    write("problem.json", SHIFT)
    assert (main(["tasks", "problem.json"]), main(["tune", "problem.json"])) == (0, 2)
    assert capsys.readouterr().err.count("problem.json, line 19: tuning needs the kernel") == 2


def test_results_are_sent_to_import():
    with pytest.raises(at.InputError, match="aiotune import"):
        read('{"results": []}')


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Conditions"', '"Condition"', "Did you mean 'Conditions'"),
        ('"GridDivX"', '"griddivx"', "Did you mean 'GridDivX'"),
        ('"Values": "[0]"', '"Vaules": "[0]"', "Did you mean 'Values'"),
        ('"[0]"', '"[9**9**9]"', "4096 bits"),
        ('"[0]"', '"range(10**12)"', "at most 1,000,000 values"),
        ('"[0]"', "\"__import__('os').getcwd()\"", "not allowed"),
        ("not items", "not itmes", "Did you mean 'items'"),
        ("max(items)", "max(itmes)", "Did you mean 'items'"),
        ('"Language": "OpenCL"', '"Language": "Vulkan"', "Choose from CUDA, OpenCL"),
        ('"Random"', '"Script"', "FillType cannot be 'Script'"),
        ('"FillValue": 1000', '"FillValue": 1e12', "does not fit"),
        ('"TargetName": "to"', '"TargetName": "too"', "Did you mean 'to'"),
        ('"BudgetValue": 1.0', '"BudgetValue": 2', "at most 1"),
        ('"X": "block_size_x"', '"X": "block_size"', "Did you mean 'block_size_x'"),
        ('"Size": 4,', '"Size": 4', "not valid JSON"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    line = SHIFT[: SHIFT.index(old)].count("\n") + 1
    with pytest.raises(at.InputError, match=rf"my\.json, line {line}: .*{message}"):
        read(SHIFT.replace(old, new, 1))
