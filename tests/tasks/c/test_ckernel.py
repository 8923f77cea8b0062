import codecs
import shutil
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.core.machine import shell_line
from aiotune.tasks.c import toolchain
from tests.helpers import (
    SEGFAULT,
    SharedLog,
    compiler_script,
    run_shown_command,
    statuses,
    trial_at,
    tune_one,
    write,
)

X = np.arange(1, 65, dtype=np.float32)
DOUBLE = "void twice(float *y, const float *x) { for (int i = 0; i < 64; i++) y[i] = x[i] * K; }"
needs_openmp = pytest.mark.skipif(
    not toolchain.find(None, cplusplus=False).has_openmp, reason="the compiler lacks OpenMP"
)


def twice(source=DOUBLE, space=None, **options):
    defaults = {
        "function": "twice",
        "args": (at.out(64, np.float32), X),
        "reference": lambda x: 2 * x,
        "flags": ["-O1"],
    }
    return at.CKernel(source, space=space or {"K": [2]}, **defaults | options)


@pytest.mark.both_loops
async def test_each_way_to_fail_gets_its_status_and_only_a_right_answer_wins():
    source = """
        #include <unistd.h>
        void twice(float *y, float *x) {
            for (int i = 0; i < (K == 1 ? 63 : 64); i++) y[i] = x[i] * (K == 2 ? 2.01f : 2);
            if (K == 0) usleep(2000);
            if (K == 3) *(volatile int *)0 = 1;
            if (K == 4) sleep(45);
            if (K == 5) y[64] = 0;
            if (K == 6) x[3] = 0;
        #if K == 7
        #error not this one
        #endif
        }
    """
    result = await tune_one(twice(source, {"K": [0, 1, 2, 3, 4, 5, 6, 7, 8]}), run_timeout=2)
    expected = {
        1: ("wrong_answer", "write every element"),
        2: ("wrong_answer", "64 of 64 values differ"),
        3: ("crashed", SEGFAULT),
        4: ("timeout", "run_timeout"),
        5: ("wrong_answer", "past the end of args[0]"),
        6: ("wrong_answer", "changed args[1]"),
        7: ("build_error", "not this one"),
    }
    for k, (status, words) in expected.items():
        trial = trial_at(result, K=k)
        assert (trial.status, trial.cost) == (status, None)
        assert words in trial.error
    assert (result.config, result.check) == ({"K": 8}, "reference")


async def test_a_kernel_that_works_only_on_its_first_call_cannot_win():
    source = DOUBLE.replace("{ for", "{ static int calls; if (calls++) return; for")
    with pytest.raises(at.TuningError, match="wrong answer"):
        await tune_one(twice(source))


@pytest.mark.parametrize("compiler", ["cc", "clang"])
@pytest.mark.parametrize("language", ["c", "c++"])
async def test_scalars_convert_to_the_declared_types_and_arrays_are_aligned(compiler, language):
    compiler = {"cc": "c++", "clang": "clang++"}[compiler] if language == "c++" else compiler
    if compiler in ("cc", "c++"):
        compiler = toolchain.find(None, cplusplus=language == "c++").command
    elif not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    source = """
        #include <stddef.h>
        #include <stdint.h>
        static void step(double *y, const short (*m)[3], float f, double d, int i, size_t n) {
            y[0] = f; y[1] = d; y[2] = i; y[3] = (double)n; y[4] = m[0][1];
            y[5] = (double)((uintptr_t)y % 128 + (uintptr_t)m % 128);
        }
    """
    transposed = np.arange(6, dtype=np.int16).reshape(3, 2).T
    task = at.CKernel(
        source,
        function="step",
        space={"K": [0]},
        args=(at.out(6, float), transposed, 1.5, np.float32(0.25), -7, 2**40),
        reference=lambda m, *scalars: [*scalars, m[0, 1], 0],
        flags="-O2 -Wall -Wextra -Wpedantic -Werror",
        compiler=compiler,
        rtol=0,
        atol=0,
    )
    assert (await tune_one(task)).config == {"K": 0}


async def test_cplusplus_is_recognised_and_candidates_share_no_statics():
    source = """
        #include <vector>
        namespace lib {
        template <class T> void twice(T *y, const T *x) {
            static std::vector<T> factor(1, K);
            for (int i = 0; i < 64; i++) y[i] = x[i] * factor[0];
        }
        }
    """
    result = await tune_one(
        twice(source, {"K": [2, 3]}, function="lib::twice<float>", default={"K": 3})
    )
    assert statuses(result, "K") == {2: "ok", 3: "wrong_answer"}


async def test_every_kind_of_value_becomes_a_macro():
    source = """
        void twice(float *y, const float *x) {
            int order[] = {TILE};
        #ifndef NOTHING
            for (int i = 0; i < 64; i++) y[i] = (TYPE)(x[i] * TILE_0 * order[1] * HALF * ON);
        #endif
        }
    """
    space = {"TILE": [(1, 4)], "TYPE": ["long int"], "HALF": [0.5], "ON": [True], "NOTHING": [None]}
    assert (await tune_one(twice(source, space))).config["TILE"] == [1, 4]


@needs_openmp
async def test_openmp_is_on_by_default_and_survives_many_candidates():
    source = """
        #include <omp.h>
        void threads(int *count) {
        #pragma omp parallel num_threads(T)
            if (omp_get_thread_num() == 0) *count = omp_get_num_threads() == T;
        }
    """
    task = at.CKernel(
        source, "threads", {"T": [1, 2, 3]}, args=(at.out(1, "i4"),), reference=lambda: 1
    )
    result = await tune_one(task, timing=at.Timing(repeat=2))
    assert set(statuses(result, "T").values()) == {"ok"}


async def test_openmp_left_out_of_the_flags_is_pointed_out(caplog):
    await tune_one(twice(DOUBLE.replace("{ for", "{\n#pragma omp parallel for\nfor")))
    assert "flags= has no -fopenmp" in caplog.text


async def test_an_in_place_kernel_gets_fresh_input_on_every_call():
    source = """
        #include <stdlib.h>
        void twice(float *x) { if (x[0] != 1) abort(); for (int i = 0; i < 64; i++) x[i] *= K; }
    """
    result = await tune_one(twice(source, {"K": [2, 3]}, args=(at.inout(X),)))
    assert statuses(result, "K") == {2: "ok", 3: "wrong_answer"}
    assert X[0] == 1


async def test_without_a_reference_the_default_is_the_reference_even_after_a_crash():
    source = DOUBLE.replace("{ for", "{ if (K == 0) __builtin_trap(); for").replace(
        "* K", "* K * K"
    )
    result = await tune_one(twice(source, {"K": [0, 1, -2, 2]}, reference=None, default={"K": 2}))
    assert result.trials[0].config == {"K": 2}
    assert statuses(result, "K") == {2: "ok", 0: "crashed", 1: "wrong_answer", -2: "ok"}
    assert result.check == "default"


async def test_a_default_that_leaves_output_unwritten_is_no_reference():
    task = twice(DOUBLE.replace("64", "60"), {"K": [2, 3]}, reference=None, default={"K": 2})
    with pytest.raises(at.TuningError, match=r"(?s)the default, which .* two calls disagree"):
        await tune_one(task)


async def test_with_nothing_to_check_against_the_result_says_unchecked():
    assert (await tune_one(twice(reference=None))).check == "unchecked"


def source_that_logs_calls(log, body):
    return f"""
        #include <stdio.h>
        #include <unistd.h>
        void twice(float *y, const float *x) {{
            FILE *log = fopen("{Path(log.path).as_posix()}", "a");
            fprintf(log, "%d\\n", K); fclose(log);
            for (int i = 0; i < 64; i++) y[i] = x[i] * 2;
            {body}
        }}
    """


@pytest.mark.parametrize("flags", ["-O1", "-O1 -g"])
async def test_identical_binaries_are_timed_once(tmp_path, flags):
    log = SharedLog(tmp_path / "calls")
    first_call = "static int calls; if (!calls++) fprintf("
    source = source_that_logs_calls(log, "").replace("fprintf(", first_call)
    task = twice(source, {"K": [1, 2], "UNUSED": range(4)}, flags=flags)
    result = await tune_one(task, timing=at.Timing(number=1, repeat=3), confirm=False)
    assert len(result.trials) == 8
    assert len({trial.cost for trial in result.trials}) <= 2  # Two times may be equal.
    assert sorted(trial.samples for trial in result.trials) == [0] * 6 + [3] * 2
    assert sorted(log.lines()) == ["1", "2"]  # The other six libraries were never called.


async def test_a_clearly_slow_candidate_is_called_once(tmp_path):
    log = SharedLog(tmp_path / "calls")
    result = await tune_one(
        twice(source_that_logs_calls(log, "usleep(K);"), {"K": [300_000]}, default={"K": 10})
    )
    assert log.lines().count("300000") == 1
    assert trial_at(result, K=300_000).cost >= 0.3
    assert result.speedup == 1


async def test_builds_overlap_each_other_and_never_a_timing(tmp_path, monkeypatch):
    log = SharedLog(tmp_path / "steps")
    before = f"""
        log = open({log.path!r}, "a", 1); log.write("start\\n"); time.sleep(0.2)
        for _ in range(400):  # On a busy machine, the three workers start far apart.
            if open(log.name).read().count("start") >= 3: break
            time.sleep(0.05)
    """
    wrapper = compiler_script(tmp_path / "my cc.py", before, after="log.write('end\\n')")
    monkeypatch.setenv("CC", shell_line(wrapper))
    await tune_one(
        twice(source_that_logs_calls(log, ""), {"K": range(9)}),
        workers=3,
        timing=at.Timing(number=1),
    )
    building = most = timed = 0
    for line in log.lines():
        building += {"start": 1, "end": -1}.get(line, 0)
        most = max(most, building)
        if line.isdigit():
            timed += 1
            assert building == 0
    assert (most, timed >= 9) == (3, True)


async def test_a_source_that_never_builds_stops_early_with_a_command_that_shows_why(tmp_path):
    path = write(tmp_path / "my kernel é.c", "\n" + DOUBLE.replace("* K", "* TILE"))
    events = []
    with pytest.raises(at.TuningError, match="for the same reason") as caught:
        await tune_one(twice(path, {"K": range(500)}), workers=2, on_event=events.append)
    assert f"{path}:2:" in str(caught.value)
    assert sum(isinstance(event, at.TrialFinished) for event in events) < 20
    again = run_shown_command(caught.value)
    assert again.returncode != 0
    assert "TILE" in again.stderr
    write(path, DOUBLE)
    assert run_shown_command(caught.value).returncode == 0


async def test_a_wrong_answer_comes_with_a_command_too():
    with pytest.raises(at.TuningError) as caught:
        await tune_one(twice(space={"K": [3]}))
    again = run_shown_command(caught.value)
    assert again.returncode == 1
    assert "wrong_answer: args[0] is wrong" in again.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": "thrice"}, "cannot call thrice"),
        ({"args": (at.out(64, "f4"), X, 1), "reference": None}, "too many arguments"),
        ({"args": (at.out(64, "f4"), 1), "reference": None}, "cannot call twice"),
        ({"flags": ["-lnowhere"]}, "nowhere"),
    ],
)
async def test_a_call_that_does_not_fit_is_explained(options, message):
    with pytest.raises(at.TuningError, match=message):
        await tune_one(twice(**options))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("latin-1"),
        lambda text: text.replace("\n", "\r\n").encode(),
    ],
)
async def test_files_as_editors_save_them(tmp_path, save):
    write(tmp_path / "two.h", "#define TWO 2\n")
    text = f'/* café */\n#include "two.h"\n{DOUBLE.replace("* K", "* TWO")} // no newline'
    (tmp_path / "k.c").write_bytes(save(text))
    assert (await tune_one(twice(str(tmp_path / "k.c")))).config == {"K": 2}


async def test_records_are_reused_only_while_all_that_matters_is_the_same(tmp_path):
    write(tmp_path / "inner.h", "#define TWO 2\n")
    write(tmp_path / "outer.h", '#include "inner.h"\n')
    path = write(tmp_path / "k.c", f'#include "outer.h"\n{DOUBLE}')

    async def measured(timing=at.Timing(), **options):  # noqa: B008
        events = []
        await tune_one(twice(path, **options), records="r", on_event=events.append, timing=timing)
        return any(isinstance(event, at.TrialFinished) for event in events)

    assert await measured()
    assert not await measured()
    assert await measured(flags=["-O2"])
    assert await measured(args=(at.out(64, np.float32), X + 1))
    assert await measured(rtol=0.5)
    assert await measured(workload={"n": 64})
    assert await measured(compiler=[*toolchain.find(None, cplusplus=False).command, "-pipe"])
    assert await measured(timing=at.Timing(flush_cache=True, repeat=1))
    assert not await measured()
    write(tmp_path / "inner.h", "#define TWO 2.0\n")
    assert await measured()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": Path("nowhere.c")}, "nowhere.c does not exist"),
        ({"source": "nowhere.c"}, "nowhere.c does not exist"),
        ({"source": " "}, "empty"),
        ({"function": "f(); evil"}, "name of a C"),
        ({"space": {"a-b": [1]}}, "C macro"),
        ({"args": (at.out(64, "f4"), [1, 2])}, r"args\[1\] \(list\) cannot be passed to C"),
        ({"args": X}, r"args=\(x,\)"),
        ({"reference": X}, "must be a function"),
        ({"reference": lambda y, x: x}, "all but out"),
    ],
)
def test_bad_tasks_are_refused_when_made(options, message):
    with pytest.raises(at.InputError, match=message):
        twice(**options)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: x[:3], r"returned shape \(3,\)"),
        (lambda x: None, "returned None"),
        (lambda x: x.nope, "reference raised AttributeError"),
    ],
)
async def test_a_broken_reference_is_blamed_and_not_the_candidates(reference, message):
    with pytest.raises(at.InputError, match=message):
        await tune_one(twice(reference=reference))


@pytest.mark.parametrize("knob", ["K", "NDEBUG"])
async def test_heavy_headers_are_precompiled_and_still_see_a_knob_that_touches_them(
    knob, temporary_folder
):
    if not toolchain.find(None, cplusplus=True).is_gcc:
        pytest.skip("only GCC precompiles headers")
    source = """
        // A comment first.
        #include <vector>
        #include <cassert>
        void twice(float *y, const float *x) {
            std::vector<float> two(1, 2);
            assert(!two.empty() && (two[0] = 3));
            for (int i = 0; i < 64; i++) y[i] = x[i] * two[0];
        }
    """
    task = twice(source, {knob: [1, 2]}, reference=lambda x: x * (2 if knob == "NDEBUG" else 3))
    async with at.Engine(workers=1) as engine:
        result = await engine.start(task).result()
        assert len(list(temporary_folder.rglob("*.gch"))) == 1
    assert statuses(result["twice"], knob) == {1: "ok", 2: "ok"}


async def test_knobs_that_the_source_ignores_are_pointed_out(caplog):
    await tune_one(twice(space={"K": [2], "TLIE": range(9)}))
    assert "every config so far builds to the same binary" in caplog.text


def test_a_library_in_the_flags_and_a_header_in_a_knob_are_part_of_the_source():
    task = twice(space={"HEADER": ['"fast.h"']}, flags=["-L", ".", "-lmine"])
    sources = []
    for name in ("libmine.a", "fast.h", "libmine.a", "fast.h"):
        write(name, str(len(sources)))
        sources.append(task.plan().fingerprint["source"])
    assert len(set(sources)) == 4


async def test_a_value_equal_to_the_defaults_is_not_taken_for_the_default():
    source = DOUBLE.replace("{ for", "{ int size[K]; for")
    result = await tune_one(twice(source, {"K": [2.0, 3, 4, 5]}, reference=None, default={"K": 2}))
    assert len(result.trials) == 5


@pytest.mark.parametrize("reference", [np.sum, None])
@pytest.mark.parametrize("draw", ["random", "standard_normal"])
async def test_a_long_sum_passes_in_any_order_but_not_without_its_last_terms(draw, reference):
    source = """
        void total(float *sum, const float *x) {
            float lanes[LANES] = {0};
            for (int i = 0; i < 100015 - DROP; i++) lanes[i % LANES] += x[i];
            *sum = 0;
            for (int i = 0; i < LANES; i++) *sum += lanes[i];
        }
    """
    x = getattr(np.random.default_rng(0), draw)(100_015, np.float32)
    x[0] -= x.sum() * (draw != "random")  # The terms cancel, to almost nothing.
    space, default = {"LANES": [1, 4, 64], "DROP": [0, 15]}, {"LANES": 16, "DROP": 0}
    options = {"args": (at.out(1, "f4"), x), "reference": reference, "default": default}
    result = await tune_one(
        at.CKernel(source, "total", space, flags="-O1", **options), confirm=False
    )
    outcomes = {(trial.config["DROP"], trial.status) for trial in result.trials}
    assert outcomes == {(0, "ok"), (15, "wrong_answer")}
