"""`workloads=` on each kind of task, and its members."""

import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import aiotune as at
from aiotune.tasks import fingerprint
from aiotune.tasks.c.source import CSource
from aiotune.tasks.files.reader import read_task_file
from aiotune.tasks.workloads import MAX_WORKLOADS, member_for, members, parent_of
from tests import kinds
from tests.helpers import WINDOWS, write

SCALE = """
void scale(float *y, const float *x, int n) {
    for (int i = 0; i + U <= n; i += U)
        for (int j = i; j < i + U; j++) y[j] = 2 * x[j];
}
"""
TOML = """
source = "scale.c"
function = "scale"
flops = "2 * n"
weight = [1, 3]
default = { U = "min(n // 3, 4)" }
args = [
    { type = "float32", shape = "n", role = "out" },
    { name = "x", type = "{dtype}", shape = ["n"] },
    "n",
]
reference = "2 * x"
where = "U <= n"
space.U = [1, 2, 4, 8]
workloads = [{ n = 6, dtype = "float32" }, { n = 16, dtype = "float32" }]
"""


def sizes(*values):
    return [{"n": n} for n in values]


def objective(**options):
    options = {"workloads": sizes(2, 8), "space": at.Space({"U": [1, 4]}, "U <= n")} | options
    return at.Objective(lambda U, n: n / U, name="f", **options)


def scale(**options):
    return at.CKernel(
        SCALE,
        "scale",
        at.Space({"U": [1, 4]}, lambda U, n: n >= U),
        args=lambda rng, n: (at.out(n, "f4"), rng.random(n, "f4"), n),
        reference=lambda x, n: 2 * x,
        **options,
    )


def statuses(result, name, workload):
    return {trial.config["U"]: trial.status for trial in result[name, workload].trials}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workloads": [{"n": 1}, {"m": 1}]}, r"same keys \(n\), but \(m=1\) lacks 'n' and adds"),
        ({"workloads": sizes(1, 2, 1)}, r"duplicate workload \(n=1\)"),
        ({"workloads": [{"n": 1, "U": 2}]}, "'U' is both a knob and a key"),
        ({"workloads": []}, "workloads is empty"),
        ({"workloads": [{}]}, "has no entries"),
        ({"workloads": {"n": [1, 2]}}, "a list with a dict for each"),
        ({"workloads": [{"n": 1}, 2]}, r"workloads\[1\] must be a dict"),
        ({"workloads": [{"n": np.float32}]}, "not a JSON value"),
        ({"workloads": sizes(*range(MAX_WORKLOADS + 1))}, "at most 10,000 workloads"),
        ({"workload": {"n": 1}}, "not both"),
        ({"workloads": [{"size": 1}]}, "uses 'n', which is not a knob.*entries are size"),
        ({"workloads": [{"size": 1}], "space": {"U": [1]}}, r"parameters are \(U, n\)"),
        ({"weight": [1, 2, 3]}, "3 numbers, for 2 workloads"),
        ({"weight": lambda n: 8 - n}, r"weight for \(n=8\)"),
        ({"flops": "2 * m"}, "flops uses 'm', which is no entry"),
        ({"flops": lambda m: m}, r"flops failed for the workload \(n=2\)"),
        ({"default": {"V": 1}}, "'V', which is not a knob"),
    ],
)
def test_bad_workloads_are_refused_when_the_task_is_made(options, message):
    with pytest.raises(at.InputError, match=message):
        objective(**options)


def test_each_member_has_its_own_weight_flops_space_and_default():
    task = objective(weight=[1, 3], flops="2 * n", default={"U": 4})
    seen = [(m.weight, m.flops, len(list(m.space)), m.default) for m in members(task)]
    assert seen == [(1, 4, 1, None), (3, 16, 2, {"U": 4})]
    other = member_for(members(task)[0], {"n": 5})
    assert (other.weight, other.flops, other.default) == (1, 10, {"U": 4})
    assert parent_of(other) is task
    with pytest.raises(at.InputError, match="lacks 'n'"):
        member_for(task, {})
    task = objective(weight=lambda n: n, default=lambda **entries: {"U": entries["n"] // 2})
    assert [(m.weight, m.default) for m in members(task)] == [(2, {"U": 1}), (8, {"U": 4})]


def test_a_single_workload_leaves_defaults_and_knobs_alone():
    def cost(U, n, scale=1):
        return U * n * scale

    def cost_in(task):
        harness = members(task)[0].plan().harness.load()
        return harness.call({"U": 2}, None, False).samples

    assert cost_in(at.Objective(cost, {"U": [2]}, workload={"n": 3, "scale": 5, "U": 7})) == [6]
    assert cost_in(at.Objective(cost, {"U": [2]}, workloads=[{"n": 3, "scale": 5}])) == [30]


@pytest.mark.parametrize("where", ["U <= n", "n > 0"])
async def test_a_workload_with_no_valid_config_is_named_and_the_others_are_tuned(where):
    task = objective(
        workloads=sizes(0, 8),
        space=at.Space({"U": [1, 4]}, where),
        metrics={"each": "cost / n"},
        objective=lambda each, n: each + n,
    )
    result = await at.tune(task, strategy="grid")
    assert (result["f", {"n": 8}].config, result["f", {"n": 8}].cost) == ({"U": 4}, 8.25)
    assert "No config is valid for the workload (n=0)" in str(result["f", {"n": 0}].error)


def test_a_fingerprint_is_that_of_the_workload_alone():
    def plans(**options):
        return [member.plan() for member in members(scale(**options))]

    (alone,), (first, _), (_, last) = (
        plans(workload={"n": 8}),
        plans(workloads=sizes(8, 4)),
        plans(workloads=sizes(16, 8)),
    )
    assert alone.fingerprint == first.fingerprint == last.fingerprint
    assert alone.key == first.key == last.key != plans(workload={"n": 4})[0].key
    assert alone.build_key == first.build_key != plans(workload={"n": 8}, flags="-O1")[0].build_key


@pytest.mark.parametrize("fn", [lambda k, n=1: k * n, lambda k, **rest: k * rest.get("n", 1)])
def test_records_are_not_shared_where_only_workloads_gives_a_function_its_entry(fn):
    def cost(**options):
        task = at.Objective(fn, {"k": [2]}, name="f", **options)
        return at.tune_sync(task, records="tuning", strategy="grid")["f"].cost

    assert (cost(workload={"n": 8}), cost(workloads=sizes(8))) == (2, 16)
    assert cost(workload={"n": 8}) == 2


@pytest.mark.parametrize(
    "given", [{"args": lambda rng, n=1: (n,)}, {"args": (1,), "reference": lambda x, n=1: n}]
)
def test_an_entry_that_overrides_a_default_of_args_or_reference_changes_the_fingerprint(given):
    def fingerprint_of(**options):
        task = at.Function(lambda x, k: x, {"k": [1]}, **given, **options)
        return members(task)[0].plan().fingerprint

    assert fingerprint_of(workload={"n": 8}) != fingerprint_of(workloads=sizes(8))
    assert fingerprint_of(workload={"m": 8}) == fingerprint_of(workloads=[{"m": 8}])


def test_a_file_that_an_entry_names_counts_for_that_workload_alone():
    def fingerprints():
        workloads = [{"path": "a.txt"}, {"path": "b.txt"}]
        task = at.Objective(
            lambda U, path: len(Path(path).read_text()), {"U": [1]}, workloads=workloads
        )
        return [member.plan().fingerprint for member in members(task)]

    write("a.txt", "a")
    write("b.txt", "b")
    before = fingerprints()
    write("b.txt", "other")
    assert [old == new for old, new in zip(before, fingerprints(), strict=True)] == [True, False]


def test_members_share_the_work_of_planning_and_large_closures(monkeypatch):
    calls, table = [], np.ones(1 << 18, "f4")
    for owner, name in ((CSource, "read"), (fingerprint, "Reach")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real: calls.append(1) or real(*args))

    def planned(count):
        calls.clear()
        task = at.CKernel(
            SCALE,
            "scale",
            {"U": [1]},
            args=lambda rng, n: (at.out(n, "f4"), table[:n], n),
            workloads=sizes(*range(1, count + 1)),
        )
        sent = cloudpickle.loads(cloudpickle.dumps(members(task)))  # As to a cluster's worker.
        return [(member.space_digest(), member.plan())[1] for member in sent], len(calls)

    (_, few), (plans, many) = planned(2), planned(50)
    assert few == many
    assert len({plan.builder for plan in plans}) == 1
    held = {part for plan in plans for part in (plan.harness, plan.harness.shared)}
    assert table.nbytes < sum(len(part.pickled) for part in held) < 2 * table.nbytes
    assert plans[6].harness.load().make_arguments(0)[1].shape == (7,)


async def test_a_function_is_checked_on_entries_that_are_not_numbers():
    def add(x, *, U):
        return x + (1 if U == 1 or x.dtype == "f4" else 2)

    task = at.Function(
        add,
        {"U": [1, 2]},
        args=lambda rng, shape, dtype: (np.zeros(shape, dtype),),
        reference=lambda x, shape: np.ones(shape, x.dtype),
        workloads=[{"shape": (2, 3), "dtype": "f4"}, {"shape": (4,), "dtype": "i4"}],
    )
    result = await at.tune(task, strategy="grid", confirm=False)
    assert statuses(result, "add", {"shape": (2, 3), "dtype": "f4"}) == {1: "ok", 2: "ok"}
    assert statuses(result, "add", {"shape": (4,), "dtype": "i4"}) == {1: "ok", 2: "wrong_answer"}


async def test_a_task_file_sizes_its_arguments_by_the_entries():
    write("scale.c", SCALE)
    (task,) = read_task_file(Path(write("task.toml", TOML))).tasks
    seen = [(member.weight, member.flops, member.default) for member in members(task)]
    assert seen == [(1, 12, {"U": 2}), (3, 32, {"U": 4})]
    sent = cloudpickle.loads(cloudpickle.dumps(task))
    unseen = member_for(sent, {"n": 5, "dtype": "int8"}).plan().harness
    _, x, n = unseen.load().make_arguments(0)
    assert (x.shape, x.dtype, n) == ((5,), "int8", 5)
    result = await at.tune(task, strategy="grid", confirm=False)
    short, long = (statuses(result, "scale", workload) for workload in task.workloads)
    assert short == {1: "ok", 2: "ok", 4: "wrong_answer"}
    assert long == dict.fromkeys([1, 2, 4, 8], "ok")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n = 16", "m = 16", "line 15: .*same keys"),
        ("n = 16", "n = 6", "line 15: .*duplicate workload"),
        ("n = 16", "n = 1.5", r"line 8: .*whole number.*The workload is \(n=1.5"),
        ("space.U", "space.n = [1]\nspace.U", "line 16: .*'n' is both a knob and a key"),
        ("[1, 2, 4, 8]", '"divisors(n)"', "line 14: the values of U cannot use an entry"),
        ("U <= n", "U <= m", "line 13: .*'m', which is not a knob"),
        ("[1, 3]", "[1]", "line 5: .*1 numbers, for 2 workloads"),
        ("n // 3", "k // 3", "line 6: .*'k', which stands for nothing"),
    ],
)
def test_a_task_file_names_the_line_of_a_bad_workload(old, new, message):
    write("scale.c", SCALE)
    with pytest.raises(at.InputError, match=message):
        read_task_file(Path(write("task.toml", TOML.replace(old, new))))


def test_tasks_of_one_name_in_a_file_keep_their_constraints_for_other_workloads():
    text = 'run = ["x", "{U}", "{n}"]\nwhere = "U <= n"\nspace.U = [1, 4]\n'
    text += "".join(f"[[task]]\nworkload.n = {n}\n" for n in (8, 16))
    first, _ = read_task_file(Path(write("task.toml", text))).tasks
    assert first.workload_constraints() == ("U <= n",)
    assert list(member_for(first, {"n": 2}).space) == [{"U": 1}]


@pytest.mark.skipif(WINDOWS, reason="its commands are a POSIX shell's")
async def test_a_command_is_built_once_for_the_entries_that_only_its_run_names():
    write("a.txt", "one\n")
    write("b.txt", "two words\n")
    log = Path("log").absolute()
    task = at.Command(
        ["sh", "run.sh", "{input}"],
        ["sh", "-c", f"echo {{U}} >> '{log}'; cp script run.sh"],
        {"U": [1, 2]},
        r"cost (\d+)",
        templates={"script": 'cat "$1"; [ {U} = 2 ] && grep words "$1"; echo cost {U}{scale}'},
        workloads=[
            {"input": name, "scale": scale} for name in ("a.txt", "b.txt") for scale in (0, 5)
        ],
        default={"U": 1},
        output="stdout",
        noisy=False,
        name="cat",
    )
    result = await at.tune(task, strategy="grid")
    assert sorted(log.read_text().split()) == ["1", "1", "2", "2"]
    assert [result["cat", workload].cost for workload in task.workloads] == [10, 15, 10, 15]
    second = [statuses(result, "cat", workload)[2] for workload in task.workloads]
    assert second == ["ok", "ok", "wrong_answer", "wrong_answer"]
    before = [member.plan().fingerprint for member in members(task)]
    write("b.txt", "changed")
    same = [old == new.plan().fingerprint for old, new in zip(before, members(task), strict=True)]
    assert same == [True, True, False, False]


async def test_a_command_may_have_a_script_and_an_answer_for_each_workload():
    for name, text in (("a", "print('A', 1)"), ("b", "print('B', 2)")):
        write(f"{name}.py", text)
        write(f"{name}.out", f"{name.upper()} 1")
    task = at.Command(
        [sys.executable, "{script}.py", "{U}"],
        space={"U": [1]},
        expect=Path("{script}.out"),
        workloads=[{"script": "a"}, {"script": "b"}],
        noisy=False,
        name="p",
    )
    result = await at.tune(task, strategy="grid")
    found = [statuses(result, "p", workload) for workload in task.workloads]
    assert found == [{1: "ok"}, {1: "wrong_answer"}]


def test_bad_placeholders_of_entries_are_refused():
    for word, workload, message in (
        ("{sise}", {"size": 1}, "names no knob or entry. Did you mean 'size'"),
        ("{shape[2]}", {"shape": [1]}, r"is no part of \[1\]"),
        ("{here}", {"here": 1}, "Rename that entry"),
    ):
        with pytest.raises(at.InputError, match=message):
            at.Command(["x", word], space={"U": [1]}, workloads=[workload])


async def test_a_launch_is_sized_by_each_workload():
    kinds.require_pocl()
    task = at.OpenCLKernel(
        "__kernel void f(__global int *y) { y[get_global_id(0)] = get_global_size(0); }",
        "f",
        {"U": [2, 4]},
        global_size="n",
        local_size="U",
        args=lambda rng, n: (at.out(n, "i4"),),
        reference=lambda n: np.full(n, n, "i4"),
        workloads=sizes(6, 16),
    )
    result = await at.tune(task, strategy="grid", confirm=False)
    assert statuses(result, "f", {"n": 6}) == {2: "ok", 4: "invalid"}
    assert statuses(result, "f", {"n": 16}) == {2: "ok", 4: "ok"}
