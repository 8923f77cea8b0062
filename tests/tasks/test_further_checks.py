"""`check_args`, `verify`, and a reference that is another kernel."""

import math

import numpy as np
import pytest

import aiotune as at
from aiotune.core.trial import Failure
from aiotune.measure.arguments import Arguments
from aiotune.measure.verifier import VerifiedOutputs
from tests.helpers import statuses, trial_at, tune_one

QUICK = {"timing": at.Timing(repeat=1), "confirm": False}
LARGEST = """
void largest(float *out, const float *in, int n, float floor) {
    int end = WAY == 1 ? n / 4 * 4 : WAY == 2 ? (n + 3) / 4 * 4 : n;
    if (WAY == 3 && n % 4) *(volatile int *)0 = 1;
    for (int i = 0; i < end; i++) floor = in[i] > floor ? in[i] : floor;
    *out = floor;
}"""
OUT = at.out(1, np.float32)


def rising(n, floor=0.0):
    return OUT, np.arange(n, dtype=np.float32), n, floor


def largest(ways=(0, 1, 2, 3), source=LARGEST, **options):
    usual = {"args": rising(64), "reference": lambda x, n, floor: [x.max()], "flags": "-O1"}
    return at.CKernel(source, "largest", {"WAY": ways}, **usual | options)


async def test_no_config_works_that_drops_a_tail_or_reads_past_the_end():
    await tune_one(largest([1]), records="records", **QUICK)
    assert at.Best.load("records").get("largest") == {"WAY": 1}
    task = largest(check_args=[rising(8, floor=0), lambda rng: rising(7)])
    result = await tune_one(task, records="records", **QUICK)
    assert statuses(result, "WAY") == {0: "ok", 1: "wrong_answer", 2: "wrong_answer", 3: "crashed"}
    assert trial_at(result, WAY=1).error.startswith("on check_args[1], args[0] is wrong")
    assert "memory beside an array" in trial_at(result, WAY=2).error
    assert "check_args[1]" in trial_at(result, WAY=3).error
    assert at.Best.load("records").get("largest") == {"WAY": 0}


async def test_a_fault_that_ctypes_reports_on_windows_is_a_crash_on_any_input():
    def double(x, faults_at):
        if len(x) == faults_at:
            raise OSError("exception: access violation writing 0x0000000000000000")
        x *= 2

    inputs = {"args": (at.inout(np.ones(4)),), "check_args": [(at.inout(np.ones(3)),)]}
    task = at.Function(double, {"faults_at": [0, 3, 4]}, default={"faults_at": 0}, **inputs)
    result = await tune_one(task, **QUICK)
    assert statuses(result, "faults_at") == {0: "ok", 3: "crashed", 4: "crashed"}


async def test_a_read_past_the_end_is_found_even_if_the_answer_is_right():
    source = """#include <stdint.h>
    void largest(float *out, const volatile float *in, int n, float floor) {
        if (WAY >= 2 && (uintptr_t)in % 128) *(volatile int *)0 = 1;  /* It needs its alignment. */
        int extra[] = {0, 1, 0, 32};
        for (int i = 0; i < n + extra[WAY]; i++) {
            float value = in[i];
            if (i < n && value > floor) floor = value;
        }
        *out = floor;
    }"""
    result = await tune_one(largest(source=source, check_args=[rising(7)]), **QUICK)
    error = "on check_args[0], it reads past the end of args[1]"
    errors = {trial.config["WAY"]: trial.error for trial in result.trials}
    assert errors == {0: None, 1: error, 2: None, 3: error}


async def test_a_default_supplies_the_answers_for_other_workloads():
    def total(x, block):
        return x[: x.size // block * block].sum()

    options = {"workloads": [{"n": 8}, {"n": 16}], "default": {"block": 1}}
    args = lambda rng, n: (rng.random(n) + 1,)  # noqa: E731
    task = at.Function(total, {"block": [1, 2, 4]}, args=args, check_args=[{"n": 6}], **options)
    for result in (await at.tune(task, strategy="grid", **QUICK)).values():
        assert statuses(result, "block") == {1: "ok", 2: "ok", 4: "wrong_answer"}


async def test_a_case_of_other_types_is_the_tasks_fault():
    task = largest(check_args=[(OUT, np.ones(7), 7, 0.0)])
    with pytest.raises(at.InputError, match=r"check_args\[0\].*float64, but args\[1\].*float32"):
        await tune_one(task, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"check_args": rising(7)}, r"check_args\[0\] must be a tuple"),
        ({"check_args": [{"n": 7}]}, "'n', which is no entry"),
        ({"check_args": [{"n": 7}], "workload": {"n": 64}}, "args must be a function that names"),
        ({"check_args": [rising(7)] * 101}, "at most 100"),
        ({"verify": True}, "verify must be a function"),
        ({"verify": lambda outputs: True}, r"function of \(outputs, expected\)"),
        ({"reference": "plain.c"}, "It may also be the task of a kernel"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(at.InputError, match=message):
        largest(**options)


async def test_verify_judges_outputs_of_another_shape_than_the_answer():
    source = """void sums(float *parts, const float *in, int n) {
        for (int p = 0; p < 4 - (PARTS == 3); p++) parts[p] = 0;
        for (int i = 0; i < n; i++) parts[i % PARTS] += in[i];
    }"""
    task = at.CKernel(
        source,
        "sums",
        {"PARTS": [2, 3, 4]},
        args=lambda rng: (at.out(4, np.float32), rng.random(50, np.float32), 50),
        reference=lambda x, n: x.sum(),
        verify=lambda outputs, expected, atol: abs(outputs.sum() - expected) < atol,
        atol=1e-3,
    )
    result = await tune_one(task, timing=at.Timing(repeat=1))
    assert statuses(result, "PARTS") == {2: "ok", 3: "wrong_answer", 4: "ok"}
    assert (result.check, result.warnings) == ("reference", [])


async def test_verify_needs_no_reference_and_must_give_a_verdict():
    def verify(got, expected):
        assert expected is None and got != 2, "it is two"
        return {0: True, 1: False}.get(got)

    task = at.Function(lambda k: k, {"k": [0, 1, 2, 3]}, verify=verify)
    result = await tune_one(task, **QUICK)
    assert statuses(result, "k") == {0: "ok", 1: "wrong_answer", 2: "wrong_answer", 3: "run_error"}
    assert "returned None" in trial_at(result, k=3).error and trial_at(result, k=0).checked


def judged(verify, output, answer):
    arguments = Arguments([1, 2, at.inout(np.array(output))], row_major=True)
    try:
        expected = VerifiedOutputs(answer, arguments, verify)
        expected.check(None)
        expected.check(None)
    except Failure as failure:
        return failure.status
    return "ok"


@pytest.mark.parametrize(
    "verify",
    [
        lambda outputs, expected: np.allclose(outputs, expected),
        lambda outputs, expected: np.allclose(outputs[0], expected[0]),
        lambda outputs, expected: np.allclose(outputs[2], expected[2]),
        lambda outputs, expected: len(outputs) == len(expected) and outputs[0] == expected[0],
        lambda outputs, expected: np.array_equal(outputs[0], expected),
        lambda outputs, expected: np.array_equal(outputs, expected[0]),
        lambda outputs, expected: np.sort(expected[0], None) == np.sort(outputs[0], None),
        lambda outputs, expected: np.testing.assert_equal(outputs[0], expected[0]) is None,
        lambda outputs, expected: all(np.all(outputs[i] == expected[i]) for i in range(4)),
        lambda outputs, expected: all(map(np.allclose, outputs, expected)),
        lambda outputs, expected: np.all(outputs[0] >= 0) and outputs[1:] == expected[1:],
        lambda outputs, expected: abs(outputs - expected).max() < 0.1,
    ],
)
@pytest.mark.parametrize("shape", [(4,), (4, 2)])
def test_verify_sees_all_of_one_output_whether_it_expects_an_array_or_a_list(verify, shape):
    right = np.arange(np.prod(shape), dtype=float).reshape(shape)
    wrong = right.copy()
    wrong[-1] += 1
    for answer in (right, [right], (right,)):
        assert judged(verify, right, answer) == "ok"
        assert judged(verify, wrong, answer) == "wrong_answer"


@pytest.mark.parametrize(
    "verify",
    [
        lambda outputs, expected: math.isclose(outputs[0], expected),
        lambda outputs, expected: math.isclose(outputs[0][0], expected[0]),
    ],
)
def test_verify_may_take_the_element_of_an_output_that_has_only_one(verify):
    assert [judged(verify, [value], 3.0) for value in (3.0, 4.0)] == ["ok", "wrong_answer"]


@pytest.mark.parametrize("verdict", [0.5, "wrong", (False for _ in "x")])
def test_only_truth_values_are_verdicts(verdict):
    assert judged(lambda outputs, expected: verdict, [1.0], None) == "run_error"


async def test_the_reference_may_be_a_kernel_of_another_kind():
    def in_python(out, x, n, floor, skipped):
        out[0] = x[: n - skipped * (n % 2)].max()

    checking = {"args": rising(64), "check_args": [rising(7)]}
    function = at.Function(in_python, {"skipped": [0, 1]}, reference=largest([0]), **checking)
    kernel = largest([0, 1], reference=function, **checking)
    result = await at.tune([function, kernel], strategy="grid", **QUICK)
    assert statuses(result["in_python"], "skipped") == {0: "ok", 1: "wrong_answer"}
    assert statuses(result["largest"], "WAY") == {0: "ok", 1: "wrong_answer"}


async def test_a_reference_that_does_not_build_is_named():
    broken = at.CKernel("void largest() { no such thing; }", "largest")
    with pytest.raises(at.InputError, match=r"the reference, largest .* failed: .*error"):
        await tune_one(largest(reference=broken), **QUICK)


def test_each_check_is_part_of_the_fingerprint():
    choices = [
        {},
        {"check_args": [rising(7)]},
        {"check_args": [rising(9)]},
        {"verify": lambda outputs, expected: True},
        {"verify": lambda outputs, expected: False},
        {"reference": largest([0])},
        {"reference": largest([1])},
    ]
    fingerprints = {str(largest(**options).plan().fingerprint) for options in choices}
    assert len(fingerprints) == len(choices)
