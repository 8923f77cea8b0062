"""Candidates that carry results from call to call cannot win, and right ones are not harmed."""

import time

import numpy as np
import pytest

import aiotune as at
from aiotune.core.peak_speed import beyond_peak
from aiotune.measure.arguments import Arguments
from aiotune.measure.input_parts import InputParts
from tests import kinds
from tests.helpers import SharedLog, aiotune, statuses, trial_at, tune_one, write

N = 512
RNG = np.random.default_rng(7)
X, W = RNG.standard_normal((2, N), np.float32)
EVERY_ONE = {"confirm": False, "timing": at.Timing(repeat=1)}
"""With `PROBED` as well, every candidate leads, whatever its time."""
PROBED = {"objective": "0 * time"}

CENTRE = """
#include <string.h>
static float mean(const float *x) { float s = 0; for (int i = 0; i < 512; i++) s += x[i]; return s / 512; }
void centre(float *y, const float *x, const float *w) {
    static float first, key, saved[512], seen[512];
    static const float *address;
    float m = WAY == 1 && first ? first : (first = mean(x));
    if (WAY == 2 && y[0] == (x[0] - m) * w[0]) return;
    int known = WAY == 3 ? address == x : WAY == 4 ? key == x[0] + x[511] + w[0]
        : WAY == 5 && !memcmp(seen, x, sizeof seen);
    for (int i = 0; !known && i < 512; i++) saved[i] = (x[i] - m) * w[i];
    address = x, key = x[0] + x[511] + w[0];
    memcpy(seen, x, sizeof seen), memcpy(y, saved, sizeof saved);
}
"""  # noqa: E501


def centred(x, w):
    return (x - x.mean()) * w


def drawn(rng):
    return at.out(N, "f4"), *rng.standard_normal((2, N), np.float32)


FIXED = at.out(N, "f4"), X, W


@pytest.mark.parametrize(
    ("args", "ways"), [(FIXED, [0, 1, 2, 4]), (drawn, [0, 3, 5])], ids=["fixed", "drawn"]
)
async def test_c_kernels_that_keep_state_are_wrong(args, ways):
    task = at.CKernel(CENTRE, "centre", {"WAY": ways}, args=args, reference=centred, **PROBED)
    result = await tune_one(task, **EVERY_ONE)
    assert statuses(result, "WAY") == {way: "wrong_answer" if way else "ok" for way in ways}
    assert "keeps state between calls" in trial_at(result, WAY=ways[-1]).error
    assert result.warnings == []


async def test_a_default_that_keeps_state_is_no_reference_for_itself():
    task = at.CKernel(CENTRE, "centre", {"WAY": [1, 0]}, args=FIXED, default={"WAY": 1}, **PROBED)
    assert statuses(await tune_one(task, **EVERY_ONE), "WAY") == {1: "wrong_answer", 0: "ok"}


async def test_a_reference_that_closes_over_its_data_is_pointed_out_also_after_a_resume():
    answer = centred(X, W)
    options = {"args": FIXED, "reference": lambda x, w: answer, **PROBED}
    task = at.CKernel(CENTRE, "centre", {"WAY": [0, 1]}, **options)
    result = await tune_one(task, records="records")
    assert statuses(result, "WAY") == {0: "ok", 1: "wrong_answer"}
    assert result.check == "reference"
    assert "no second input" in result.warnings[0]
    assert (await tune_one(task, records="records")).warnings == result.warnings


async def test_a_python_cache_in_a_modules_globals_is_found(monkeypatch, tmp_path):
    text = """
        cache = {}
        def total(parts, keep):
            if not keep or "total" not in cache:
                cache["total"] = sum(parts["values"])
            return cache["total"]
    """
    write(tmp_path / "caching.py", text)
    monkeypatch.syspath_prepend(tmp_path)
    from caching import total

    checking = {"args": ({"values": X.tolist()},), "reference": lambda parts: sum(parts["values"])}
    task = at.Function(total, {"keep": [False, True]}, **checking, **PROBED)
    assert statuses(await tune_one(task, **EVERY_ONE), "keep") == {
        False: "ok",
        True: "wrong_answer",
    }


async def test_arrays_in_containers_and_drawn_text_get_a_second_input():
    cache = {}

    def work(pair, text, cached):
        parts = {"array": pair[0] * pair[1], "text": text.count(b"a")}
        return parts | {name: cache.setdefault(name, parts[name]) for name in {cached} & {*parts}}

    def args(rng):
        return (X.reshape(16, -1), 2), rng.bytes(9999)

    space, reference = {"cached": ["array", "text", "nothing"]}, lambda *given: work(*given, "")
    task = at.Function(work, space, args=args, reference=reference, **PROBED)
    result = await tune_one(task, **EVERY_ONE)
    assert [trial.config["cached"] for trial in result.trials if trial.status == "ok"] == [
        "nothing"
    ]


def test_an_argument_that_is_copied_to_constant_memory_stays_as_it_is():
    factors = np.array([0.5, 2.5, 1.5, 0.25], "f4")
    arguments = Arguments((at.out(4, "f4"), X, factors), row_major=True)
    assert [part.size for part in InputParts(arguments, [2]).values.values()] == [N]


async def test_a_stored_answer_is_retracted_once_a_rival_shows_that_it_should_change():
    answer = np.cumsum(X)

    def running(x, stored):
        return answer if stored else np.cumsum(x)

    checking = {"args": (X,), "reference": np.cumsum}
    task = at.Function(running, {"stored": [True, False]}, **checking, objective="-stored")
    result = await tune_one(task)
    assert result.config == {"stored": False}
    assert "stays the same" in trial_at(result, stored=True).error


@pytest.mark.parametrize("memory", ["every input", "its output"])
async def test_no_timed_call_gains_from_an_earlier_one(memory):
    seen = set()

    def double(y, x, k):
        known = x.tobytes() in seen if memory == "every input" else np.array_equal(y, 2 * x)
        time.sleep(0 if known else 0.02)
        seen.add(x.tobytes())
        y[:] = 2 * x

    args = at.out(N, "f4"), np.arange(N, dtype="f4")
    task = at.Function(double, {"k": [1]}, args=args, reference=lambda x: 2 * x)
    result = await tune_one(task, records="records", confirm=False)
    assert result.cost >= 0.02
    raced = await tune_one(task, records="records")  # This run has not seen it before.
    assert raced.interval is not None
    assert raced.cost >= 0.02


async def test_an_opencl_kernel_that_trusts_its_output_is_wrong():
    kinds.require_pocl()
    source = """__kernel void twice(__global float *y, __global const float *x) {
        int i = get_global_id(0);
        if (!WAY || isnan(y[i])) y[i] = 2 * x[i];
    }"""
    options = {"args": FIXED[:2], "reference": lambda x: 2 * x, "device": "cpu", **PROBED}
    task = at.OpenCLKernel(source, "twice", {"WAY": [0, 1]}, problem_size=N, **options)
    assert statuses(await tune_one(task, **EVERY_ONE), "WAY") == {0: "ok", 1: "wrong_answer"}


@pytest.mark.parametrize("if_not", ["abort()", "return", "y[0] = 0; if (0)"])
async def test_a_kernel_may_rely_on_a_relation_between_its_inputs(if_not):
    source = f"""#include <stdlib.h>
    void copy(float *y, const float *x, const float *next) {{
        for (int i = 0; i < {N}; i++) if (next[i] != x[(i + 1) % {N}] + 1) {{ {if_not}; }}
        for (int i = 0; i < {N}; i++) y[(i + 1) % {N}] = next[i] - 1;
    }}"""
    checking = {"args": (at.out(N, "f4"), X, np.roll(X, -1) + 1), "reference": lambda x, _: x}
    result = await tune_one(at.CKernel(source, "copy", {"K": [1]}, **checking), **EVERY_ONE)
    assert statuses(result, "K") == {1: "ok"}
    assert "no second input" in result.warnings[0]


async def test_an_honest_candidate_is_timed_in_batches_on_the_tasks_own_input(tmp_path):
    log = SharedLog(tmp_path / "calls")

    def negate(y, x, k):
        log.write(np.array_equal(x, X) and np.array_equal(y, -X))
        y[:] = -x

    task = at.Function(negate, {"k": [1]}, args=FIXED[:2], reference=np.negative)
    await tune_one(task, timing=at.Timing(number=100, repeat=2), confirm=False)
    assert log.lines()[1:201] == ["True"] * 200


def test_the_summary_warns_of_an_impossible_speed_and_of_a_single_input():
    text = """
        import aiotune as at
        tasks = [at.Function(lambda k: 1, {"k": [1]}, reference=lambda: 1, flops=1e20)]
    """
    write("job.py", text)
    for _ in range(2):
        shown = aiotune("tune", "job.py", "--records", "records", "--no-confirm").stdout
        assert "beyond what the device can do" in shown
        assert "no second input" in shown


def test_real_speeds_are_within_the_peak():
    assert beyond_peak(1e-3, 1, flops=4e9, written=2 * 10**8) is None
    assert beyond_peak(1e-3, None, flops=2e13, written=8 * 10**9) is None
    assert "TB/s" in beyond_peak(5e-9, 4, written=1 << 20)
