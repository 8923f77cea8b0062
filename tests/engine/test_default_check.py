"""A default that all other configs disagree with is suspected, if they agree with each other."""

import asyncio
import sys

import numpy as np
import pytest

import aiotune as at
from tests.helpers import aiotune, tune_one, write

SUSPECTED = "the default may be the wrong one"
# The answers of the default and three others.
ANSWERS = {
    "agree": ([3, 2, 2.000001, 2], True),
    "differ": ([3, 2, 2, 4], False),
    "one is with the default": ([3, 2, 2, 3], False),
}


def function(answers, **options):
    def scale(x, WAY):
        return [x * 7, x * answers[WAY]]

    return at.Function(scale, args=(np.ones(8, "f4"),), **options)


def kernel(answers, **options):
    source = f"""void f(float *y) {{
        y[1] = (float[]){{{str(answers)[1:-1]}}}[WAY]; y[0] = y[1] != 3;
        volatile int other_binary = WAY;
    }}"""
    return at.CKernel(source, "f", args=(at.out(2, "f4"),), **options)


def command(answers, **options):
    run = [sys.executable, "-S", "-c", f"print({answers}[{{WAY}}])"]
    return at.Command(run, output="stdout", rtol=1e-4, **options)


@pytest.mark.parametrize("make", [function, kernel, command])
async def test_the_default_is_suspected_only_if_all_the_others_agree(make, caplog):
    options = {"space": {"WAY": range(4)}, "default": {"WAY": 0}}
    tasks = [make(answers, name=name, **options) for name, (answers, _) in ANSWERS.items()]
    results = await at.tune(tasks, strategy="grid", confirm=False, timing=at.Timing(repeat=1))
    for name, (_, suspected) in ANSWERS.items():
        assert (SUSPECTED in " ".join(results[name].warnings)) == suspected, name
    assert caplog.text.count(SUSPECTED) == 1
    assert ("give expect=" if make is command else "give reference=") in caplog.text


async def test_it_is_suspected_when_a_budget_of_seconds_ends_the_search(clock, monkeypatch):
    from aiotune.runners.local.runner import LocalRunner

    measure, count_agreeing = LocalRunner.measure, LocalRunner.count_agreeing

    async def stall_at_the_fourth(self, plan, config, options):
        if config["WAY"] == 3:
            clock.skip(600)
            await asyncio.Event().wait()
        return await measure(self, plan, config, options)

    async def use_up_the_budget(*arguments):
        count = await count_agreeing(*arguments)
        clock.skip(600)
        return count

    monkeypatch.setattr(LocalRunner, "measure", stall_at_the_fourth)
    monkeypatch.setattr(LocalRunner, "count_agreeing", use_up_the_budget)
    task = function([3, 2, 2, 2], space={"WAY": range(4)}, default={"WAY": 0})
    result = await tune_one(task, seconds=1000, confirm=False, workers=1)
    assert SUSPECTED in result.warnings[0]


def test_the_command_says_so_also_of_resumed_trials():
    text = """
        run = ["{python}", "-S", "-c", "print({{WAY}} > 0)"]
        output = "stdout"
        default = {{ WAY = 0 }}
        space = {{ WAY = [0, 1, 2] }}
    """
    write("aiotune.toml", text.format(python=sys.executable.replace("\\", "/")))
    for _ in range(2):
        assert SUSPECTED in aiotune("tune", "--strategy", "grid", "--no-confirm").stdout
