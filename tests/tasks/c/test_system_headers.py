import subprocess
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.tasks.c import toolchain
from tests.helpers import WINDOWS, run_shown_command, statuses, trial_at, tune_one, write

# <stdlib.h> has a member `quot` and a function `div`.
SOURCE = """
#define _GNU_SOURCE
#include <assert.h>
#include "own.h"
#include <stdlib.h>
#include <vendor.h>
void f(int *y) { assert(0); y[0] = own[0] + vendor + quot - div; }
"""


def clashing(source=SOURCE, **space):
    Path("vendor").mkdir(exist_ok=True)
    write("vendor/vendor.h", "enum { vendor = div };\n")
    write("own.h", "#include <inttypes.h>\nstatic const int own[] = {-quot};\n")
    space = {"quot": [4], "div": [2], "NDEBUG": [1]} | space
    flags, args = ["-isystem", "vendor"], (at.out(1, np.int32),)
    return at.CKernel(
        write("k.c", source), "f", space, args=args, reference=lambda: np.zeros(1), flags=flags
    )


async def test_knobs_are_hidden_from_system_headers_only_unless_those_test_them():
    task = clashing(quot=[4, 8], NDEBUG=[1, None])
    result = await tune_one(task, confirm=False, workers=1)
    outcomes = {(trial.config["NDEBUG"], trial.status) for trial in result.trials}
    assert outcomes == {(1, "ok"), (None, "crashed")}
    assert task.tuned(result.config)().tolist() == [0]


async def test_a_header_that_only_some_configs_include_is_protected_too():
    source = """
        #if WAY == 1
        #include <stdlib.h>
        #elif WAY == 2
        #include <time.h>
        #endif
        void f(int *y) { y[0] = quot - tm_sec; }
    """
    task = clashing(source, tm_sec=[4], WAY=[0, 1, 2])
    result = await tune_one(task, confirm=False, workers=1)
    assert statuses(result, "WAY") == dict.fromkeys([0, 1, 2], "ok")


async def test_the_users_own_error_is_shown_and_repeated_without_the_clash():
    with pytest.raises(at.TuningError, match="misspelt") as raised:
        await tune_one(clashing(SOURCE + "int x = misspelt;"), workers=1)
    repeated = run_shown_command(raised.value).stderr
    assert "misspelt" in repeated and "stdlib.h" not in repeated + str(raised.value)


def test_a_tuned_header_can_come_before_the_source():
    task = clashing(SOURCE + ("" if WINDOWS else "void *extension = (void *)qsort_r;"))
    config = {"quot": 4, "div": 2, "NDEBUG": 1}
    write("tuned.h", task.header(config))
    compiler = toolchain.find(None, cplusplus=False).command
    flags = ["-Werror", "-fsyntax-only", "-isystem", "vendor", "-include", "tuned.h"]
    subprocess.run([*compiler, *flags, "k.c"], check=True)
    assert "#include" not in clashing("#include <stddef.h>\nvoid f(int *y) {}").header(config)


async def test_an_installed_header_that_reads_a_knob_still_sees_it():
    Path("installed").mkdir()
    write("installed/library.h", "enum { library = rem };\n")
    source = """
        #include <library.h>
        #if WAY == 0
        #error not this way
        #elif WAY == 2
        #include <time.h>
        #endif
        void f(int *y) { y[0] = library - tm_sec; }
    """
    # This spelling makes a system folder that aiotune does not take for the user's own.
    flags = ["-iprefix", "./", "-iwithprefix", "installed"]
    space = {"WAY": [0, 1, 2, 3], "rem": [3], "tm_sec": [3]}
    task = at.CKernel(source, "f", space, args=(at.out(1, np.int32),), flags=flags)
    result = await tune_one(task, confirm=False, workers=1)
    assert statuses(result, "WAY") == {0: "build_error", 1: "ok", 2: "ok", 3: "ok"}
    assert "not this way" in trial_at(result, WAY=0).error
