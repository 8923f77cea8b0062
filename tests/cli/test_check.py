"""`aiotune check`, on pinned configs that have and have not gone wrong."""

import json
import shutil
from pathlib import Path

import pytest

from aiotune.core import machine
from tests.cli.commands import command

KERNEL = """
void scale(float *y, const float *x, int n) {
    for (volatile int pass = 0; pass < PASSES * (%s); pass++)
        for (int i = 0; i < n; i++) y[i] = 2 * x[i] + (%s);
}
"""
KERNEL_TASK = """
import numpy as np, aiotune as at
tasks = at.CKernel("k.c", "scale", {"PASSES": [20, 400]}, default={"PASSES": 400},
    args=(at.out(512, "f4"), np.arange(512, dtype="f4"), 512), reference=lambda x, n: 2 * x)
"""


def objective(body, options="", space="{'x': [1, 2, 3]}", default="{'x': 3}"):
    Path("t.py").write_text(
        f"import random, aiotune as at\ndef f(x): return {body}\n"
        f"tasks = at.Objective(f, {space}, default={default}, {options})"
    )


def pin(*flags):
    assert command("tune", "t.py", "--strategy", "grid").returncode == 0
    assert command("export", "-o", "best.json", *flags).returncode == 0


def check(*flags):
    done = command("check", "t.py", "--against", "best.json", "--json", *flags)
    verdicts = json.loads(done.stdout)
    assert done.returncode == any(verdict["status"] != "ok" for verdict in verdicts)
    return verdicts[0] if len(verdicts) == 1 else verdicts


def test_a_kernel_fails_once_it_is_wrong_or_has_lost_its_lead():
    Path("k.c").write_text(KERNEL % (1, 0))
    Path("t.py").write_text(KERNEL_TASK)
    pin()
    shutil.rmtree("tuning")
    cost, default_cost, _ = json.loads(Path("best.json").read_text())["details"][0]["lead"]
    assert cost < default_cost
    done = command("check", "t.py", "--against", "best.json", "--max-regression", "150%")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "passed scale: PASSES=20")
    assert "outputs are right" in done.stdout and "its lead over the default is" in done.stdout

    Path("k.c").write_text(KERNEL % ("PASSES == 20 ? 12 : 1", 0))
    slowed = check("--seconds", 1)
    assert slowed["status"] == "regression" and "lead over the default" in slowed["error"]
    assert slowed["cost"] < slowed["default_cost"]

    Path("k.c").write_text(KERNEL % (1, "PASSES == 20 && i == n - 1 ? 99 : 0"))
    assert check()["status"] == "wrong_answer"
    assert not Path("tuning").exists()


@pytest.mark.parametrize(("sign", "options"), [(1, ""), (-1, ""), (1, "maximize=True")])
def test_an_exact_cost_may_worsen_by_the_allowed_share_alone(sign, options):
    better = -sign if not options else sign
    objective(f"{sign} * (100 + {better} * 30 * (x == 1))", options)
    pin()
    for factor, status in (4, "ok"), (6, "regression"), (-50, "ok"):
        objective(
            f"{sign} * (100 + {better} * 30 * (x == 1)) * (1 - {better * factor / 100})", options
        )
        assert check()["status"] == status


def test_a_pinned_config_that_left_the_space_or_broke_a_limit_or_lost_to_the_default_fails():
    objective("{'cost': x, 'size': 5}", "limits=['size < 9']")
    pin()
    objective("{'cost': x, 'size': 5}", space="{'x': [2, 3]}")
    assert check()["error"] == "it is not in the space"
    objective("{'cost': x, 'size': 10 / x}", "limits=['size < 9']")
    assert check()["error"].startswith("outside the limit")
    objective("{'cost': 1 / x, 'size': 5}", "limits=['size < 9']")
    assert check()["error"] == "it is 200% worse than the default"
    objective("{'cost': 1 / x, 'size': 4 * x}", "limits=['size < 9']")
    assert check()["status"] == "ok"


def test_a_point_of_a_front_is_held_to_its_record_in_every_objective():
    options = "objectives={'size': 'min', 'speed': 'max'}"
    objective("{'size': 10 * x, 'speed': x}", options, default="{'x': 1}")
    pin("--where", "speed >= 2")
    assert (check()["config"], check()["status"]) == ({"x": 2}, "ok")
    objective("{'size': 10 * x, 'speed': x / 2}", options, default="{'x': 1}")
    assert check()["error"] == "its speed is 1, and was 2: 100% worse"
    objective("{'size': 10 * x, 'speed': x, 'age': 99 - x}", "objective='age'", default="{'x': 1}")
    assert check()["status"] == "ok"


def test_each_workload_of_a_dispatcher_is_checked():
    def write(cost):
        Path("t.py").write_text(
            f"import aiotune as at\ntasks = at.Objective(lambda x, n: {cost}, {{'x': [1, 2, 3]}},"
            " default={'x': 3}, workloads=[{'n': 1}, {'n': 2}], name='f')"
        )

    write("1 + abs(x - n)")
    pin("--variants", 2)
    write("1 + abs(x - n) + 5 * (x == 2)")
    assert [(v["config"], v["status"]) for v in check()] == [
        ({"x": 1}, "ok"),
        ({"x": 2}, "regression"),
    ]


def test_a_verdict_says_what_it_could_not_compare():
    def write(config, **fields):
        winner = {"name": "f", "config": config, "cost": 1, "timed": False} | fields
        Path("best.json").write_text(json.dumps({"version": 1, "aiotune_winners": [winner]}))

    objective("x * random.uniform(1, 1.01)", "noisy=True")
    write({"x": 1})
    found = check("--seconds", 0.01)
    assert (found["status"], found["regression"]) == ("ok", None)
    assert found["notes"][-1] == "With a recorded lead, smaller changes would show."
    write({"x": 1}, cost=1e-3, device=machine.cpu_name(), fingerprint={"timer": "device events"})
    found = check("--seconds", 0.01)
    assert found["status"] == "ok" and any("or timer" in note for note in found["notes"])
    write({"x": 3})
    assert check()["notes"][-1] == "Its cost was compared with nothing."
    write({"xx": 1})
    assert "'xx'" in check()["notes"][-1]
    Path("best.json").write_text('{"x": 1}')
    assert "holds no winners" in command("check", "t.py", "--against", "best.json").stderr


def test_a_header_that_is_named_after_the_t4_gpu_is_still_a_header():
    objective("x")
    pin()
    assert command("export", "-o", "tuned_t4.h").returncode == 0
    assert "#define x 1" in Path("tuned_t4.h").read_text()


def test_a_task_with_no_winner_or_an_unclear_percentage_is_refused(capsys):
    objective("x")
    pin()
    objective("x", "name='ff'")
    done = command("check", "t.py", "--against", "best.json")
    assert done.returncode == 2 and "has no winner for ff" in done.stderr
    assert command("check", "t.py", "--against", "none.json").returncode == 2
    for share in "5", "-1%", "nan", "five":
        with pytest.raises(SystemExit, match="2"):
            command("check", "t.py", "--against", "best.json", f"--max-regression={share}")
