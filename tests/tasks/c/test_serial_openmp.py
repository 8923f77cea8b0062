"""A kernel that calls OpenMP's functions runs on one thread where OpenMP is missing or off."""

import shlex
import sys
from pathlib import Path

import pytest

import aiotune as at
from aiotune.tasks.c import toolchain

SOURCE = """
#include <omp.h>
static int time = 1;
void count(int *found) {
    omp_lock_t lock;
    double start = omp_get_wtime();
    omp_init_lock(&lock);
    omp_set_num_threads(THREADS);
    found[0] = found[1] = 0;
    #pragma omp parallel
    {
        omp_set_lock(&lock);
        found[0] += omp_get_thread_num() + omp_get_num_threads() + omp_test_lock(&lock);
        omp_unset_lock(&lock);
    }
    while (omp_get_wtime() < start + 1e-4) {}
    found[1] = omp_get_max_threads() * time;
}
"""


def like_apples_clang():
    """A compiler that has no `omp.h`, and refuses `-fopenmp`."""
    if sys.platform == "win32":
        pytest.skip("the compiler is a shell script")
    real = shlex.join(toolchain.find(None, cplusplus=False).command)
    (script := Path("apple-cc").absolute()).write_text(
        f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec {real} -nostdinc "$@"\n'
    )
    script.chmod(0o755)
    return {"compiler": script}


@pytest.mark.parametrize(
    ("options", "note"),
    [
        (like_apples_clang, "this compiler lacks it"),
        (lambda: {"flags": "-O2", "language": "c++"}, "flags= has no -fopenmp"),
    ],
)
async def test_it_runs_on_one_thread_as_the_note_says(options, note, caplog):
    args = (at.out(2, "i4"),)
    task = at.CKernel(
        SOURCE, "count", {"THREADS": [4]}, args=args, reference=lambda: [1, 1], **options()
    )
    result = await at.tune(task, timing=at.Timing(repeat=2))
    assert [trial.status for trial in result["count"].trials] == ["ok"]
    assert f"{note}, so it runs on one thread" in caplog.text
