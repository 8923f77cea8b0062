import ctypes
import subprocess
import sys

import numpy as np
import pytest

import aiotune as at
from aiotune.process.float_mode import call_in_default_mode
from aiotune.tasks.c import toolchain
from tests.helpers import tune_one, write
from tests.tasks.c.test_ckernel import needs_openmp

# It reports for each thread whether it was in the default mode, and then changes modes.
SOURCE = """
#include <fenv.h>
#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_thread_num() 0
#endif
__attribute__((constructor)) static void on_load(void) { if (WAY == 1) fesetround(FE_UPWARD); }
void f(int *y) {
    y[0] = y[1] = 1;
    #pragma omp parallel num_threads(2)
    {
        volatile double tiny = 0x1p-1022, half = tiny / 2;
        int thread = omp_get_thread_num();
        volatile double one = 1, small = 0x1p-60, sum = one + small;
        y[thread] = half != 0 && sum == 1;
    #ifdef _WIN32  /* `fegetround` reads the x87, which only the calling thread resets. */
        if (thread == 0)
    #endif
        y[thread] &= fegetround() == FE_TONEAREST;
        if (WAY == 2 || (WAY == 3 && thread == 1)) fesetround(FE_UPWARD);
    }
}
"""
FLAGS = ["-Ofast", pytest.param("-ffast-math -fopenmp", marks=needs_openmp)]


def reporting(flags):
    args = (at.out(2, np.int32),)
    space = {"WAY": [1, 2, 3, 0]}
    return at.CKernel(SOURCE, "f", space, args=args, reference=lambda: np.ones(2), flags=flags)


def is_default(tiny=sys.float_info.min, small=2.0**-60):
    return tiny / 2 > 0 and 1 + small == 1


@pytest.mark.parametrize("flags", FLAGS)
async def test_every_candidate_starts_in_the_default_mode(flags):
    result = await tune_one(reporting(flags), confirm=False, workers=1)
    assert [trial.error for trial in result.trials if trial.status != "ok"] == []


@pytest.mark.parametrize("flags", FLAGS)
def test_a_tuned_kernel_starts_in_the_default_mode_and_restores_the_callers(flags):
    def call_each():
        for way in (1, 2, 3, 0):
            kernel = reporting(flags).tuned({"WAY": way})
            assert is_default()
            assert [kernel().tolist(), kernel().tolist()] == [[1, 1]] * 2 and is_default()

    call_in_default_mode(call_each)  # So that a failure here does not spread to other tests.


def library_that_rounds_up():
    source = "#include <fenv.h>\nvoid up(void) { fesetround(FE_UPWARD); }"
    compiler = toolchain.find(None, cplusplus=False).command
    subprocess.run([*compiler, "-shared", write("up.c", source), "-lm", "-o", "up.so"], check=True)
    return "./up.so"


def test_a_callers_own_mode_is_kept_and_does_not_reach_the_kernel():
    kernel, library = reporting("-O1").tuned({"WAY": 0}), ctypes.CDLL(library_that_rounds_up())

    def call_rounding_up():
        library.up()
        return kernel().tolist(), is_default()

    assert call_in_default_mode(call_rounding_up) == ([1, 1], False)


async def test_an_objective_does_not_pass_its_mode_on():
    path = library_that_rounds_up()

    def cost(way):
        changed = not is_default()
        ctypes.CDLL(path).up()
        return float(changed)

    result = await tune_one(at.Objective(cost, {"way": [0, 1, 2]}), workers=1)
    assert [trial.cost for trial in result.trials] == [0, 0, 0]


async def test_a_function_is_checked_and_called_again_in_the_default_mode():
    path = library_that_rounds_up()

    def report(way):
        found = is_default()
        ctypes.CDLL(path).up()
        return found

    task = at.Function(report, {"way": [0, 1]}, reference=lambda: True)
    result = await tune_one(task, workers=1, confirm=False)
    assert [trial.status for trial in result.trials] == ["ok", "ok"]
