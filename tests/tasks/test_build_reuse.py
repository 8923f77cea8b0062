"""Configs that differ only in run-time knobs share one build, and nothing else."""

import sys
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.tasks.c.builder import CBuilder
from tests import kinds
from tests.helpers import WINDOWS, statuses, tune_one, write

SPACE = {"mem": [1, 2], "level": [1, 2, 3]}
needs_shell = pytest.mark.skipif(WINDOWS, reason="needs sh")


async def tune_shell(build, run, *, noisy=False, workers=2, **options):
    """Returns the cost of each (mem, level), and how often the build ran."""
    log = Path("builds.log").absolute()
    options["env"] = {"LOG": str(log), **options.get("env", {})}
    commands = ["sh", "-c", run], ["sh", "-c", f'echo >> "$LOG"; {build}']
    task = at.Command(*commands, SPACE, r"cost (\d+)", noisy=noisy, **options)
    result = await tune_one(task, workers=workers, timing=at.Timing(repeat=1))
    costs = {tuple(trial.config.values()): trial.cost for trial in result.trials}
    return costs, len(log.read_text().splitlines())


RIGHT = {(mem, level): 10 * mem + level for mem in SPACE["mem"] for level in SPACE["level"]}


@needs_shell
async def test_a_command_is_built_once_for_its_run_knobs_and_the_race_builds_nothing():
    outcome = await tune_shell("echo {mem} > built", "echo cost $(cat built){level}", noisy=True)
    assert outcome == (RIGHT, 2)


@needs_shell
async def test_no_run_sees_what_another_config_wrote_even_through_a_path_that_the_build_kept():
    build = 'printf {mem} > state; echo "cd $PWD" > enter; ln -s "$PWD/state" link'
    run = "cd /; . $OLDPWD/enter; printf {level} >> link; sleep 0.05; echo cost $(cat state)"
    assert await tune_shell(build, run) == (RIGHT, 2)


@needs_shell
async def test_a_knob_reaches_the_build_through_a_variable():
    run = "echo cost $(cat built){level}"
    assert await tune_shell("echo $MEM > built", run, env={"MEM": "{mem}"}) == (RIGHT, 2)


@needs_shell
@pytest.mark.parametrize("use", ["cat mem.in > mem", "mv mem.in mem", "ln mem.in mem"])
async def test_only_the_templates_that_the_build_touches_count(use):
    templates = {"mem.in": "{mem}", "etc/level": "{level}"}
    outcome = await tune_shell(use, "echo cost $(cat mem etc/level)", templates=templates)
    assert outcome == (RIGHT, 2 if sys.platform == "linux" else 6)


@needs_shell
async def test_a_failed_build_is_not_repeated():
    run = "echo cost $(cat built){level}"
    costs, builds = await tune_shell("test {mem} = 1 && echo 1 > built", run)
    assert (costs, builds) == ({key: RIGHT[key] if key[0] == 1 else None for key in RIGHT}, 2)


@needs_shell
async def test_a_build_that_cannot_be_copied_is_made_for_each_config():
    build, run = "mkfifo pipe; echo {mem} > built", "echo cost $(cat built){level}"
    assert await tune_shell(build, run) == (RIGHT, 6)


def test_a_c_library_is_copied_only_if_its_preprocessed_source_is_the_same(tmp_path):
    source = "#include <assert.h>\nvoid f(int n) { assert(n > SIZE); }"
    space = {"SIZE": [1], "threads": [1, 2], "NDEBUG": [None, 1]}
    plan = at.CKernel(source, "f", space, args=(5,)).plan()
    assert plan.unread_knobs == {"threads", "NDEBUG"}
    builder: CBuilder = plan.builder.load()

    def build(name, *other, **knobs):
        config = {"SIZE": 1, "threads": 1, "NDEBUG": None} | knobs
        return builder.build(config, ["int64"], str(tmp_path / name), *other)

    first = build("first")["artifact"]
    Path(first).write_bytes(b"marked")
    assert Path(build("second", first, threads=2)["artifact"]).read_bytes() == b"marked"
    third = build("third", first, NDEBUG=1)
    assert Path(third["artifact"]).read_bytes() != b"marked" and "NDEBUG" in third["read"]


@pytest.mark.parametrize(
    ("opening", "run_knobs"),
    [
        ("// block_x is only in a comment.\n", {"block_x"}),
        ('#include "uses.h"\n', set()),
        ("#define SIZE(axis) block_##axis\nconst int size = SIZE(x);\n", set()),
    ],
)
def test_a_knob_is_launch_only_unless_the_code_can_reach_it(monkeypatch, opening, run_knobs):
    kinds.use_fake_gpus(monkeypatch)
    write("uses.h", "const int size = block_x;")
    source = write("k.cu", opening + "__global__ void k(float *x) { x[0] = TILE; }")
    space = {"block_x": [32, 64], "TILE": [1, 2]}
    args = (at.out(1, np.float32),)
    task = at.CudaKernel(source, "k", space, args=args, grid="TILE", block="block_x")
    assert task.plan().run_knobs == run_knobs


async def test_kernels_that_share_their_code_each_get_their_own_launch():
    kinds.require_pocl()
    source = "__kernel void count(__global int *n) { n[0] = get_num_groups(0); }"
    checking = {"args": (at.out(1, np.int32),), "reference": lambda: [4], "device": "cpu"}
    space = {"group": [1, 2, 4]}
    task = at.OpenCLKernel(source, "count", space, global_size=8, local_size="group", **checking)
    result = await tune_one(task, confirm=False)
    assert statuses(result, "group") == {1: "wrong_answer", 2: "ok", 4: "wrong_answer"}
    assert task.plan().run_knobs == {"group"}
