"""The build phase of a `Function`."""

import functools
import os
import time
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.process.torch_compiled import compile_again, compile_arguments
from aiotune.tasks.fingerprint import digest
from tests.helpers import SharedLog, statuses, tune_one

QUICK = {"confirm": False, "timing": at.Timing(repeat=1), "workers": 1}


def test_a_plain_function_has_no_build():
    assert at.Function(lambda k: np.zeros(k), {"k": [1]}).plan().builder is None


async def test_numba_compiles_in_the_build_worker_alone():
    numba = pytest.importorskip("numba")
    log = SharedLog(Path("compiles").absolute())

    @functools.cache
    def kernels(way):
        def first(x):
            return x + 1

        def second(x):
            return x * (3 if way == "wrong" else 2)

        second.__module__ = "a_task_file"  # As with `aiotune tune`, no worker can import it.
        return numba.njit((lambda x: x.nothing) if way == "untyped" else first), numba.njit(second)

    def both(x, way):
        first, second = kernels(way)
        result = second(first(x))
        if os.environ["TMPDIR"] == host_temporary:  # A build worker has another.
            log.write(len(first.stats.cache_misses), len(second.stats.cache_misses))
        return result

    host_temporary, space = os.environ["TMPDIR"], {"way": ["right", "wrong", "untyped"]}
    task = at.Function(both, space, args=(4,), reference=lambda x: 2 * x + 2)
    result = await tune_one(task, **QUICK)
    expected = {"right": "ok", "wrong": "wrong_answer", "untyped": "build_error"}
    assert statuses(result, "way") == expected
    assert set(log.lines()) == {"0 0"}


@pytest.mark.parametrize("limit", ["build_timeout", "run_timeout"])
async def test_compiling_counts_against_build_timeout_and_running_does_not(limit):
    numba = pytest.importorskip("numba")

    def endless(x, stalls):
        def step(x): ...

        @numba.extending.overload(step)
        def compile_step(x):
            time.sleep(45 if stalls == "build_timeout" else 0)
            return lambda x: x

        @numba.njit
        def kernel(x):
            with numba.objmode():
                time.sleep(45)
            return step(x)

        return kernel(x)

    task = at.Function(endless, {"stalls": [limit]}, args=(1,), reference=lambda x: x)
    limits = {"build_timeout": 40, "run_timeout": 40, limit: 2}
    with pytest.raises(at.TuningError, match=limit):
        await tune_one(task, **QUICK, **limits)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_compiled_torch_function_is_sent_and_hashed_by_its_arguments():
    torch = pytest.importorskip("torch")

    def plain(x, k=1):
        return x

    options = {"backend": "eager", "dynamic": False, "fullgraph": True}
    compiled = torch.compile(plain, **options)
    assert digest(compile_again(*compile_arguments(compiled))) == digest(compiled)
    assert digest(torch.compile(plain, **options | {"fullgraph": False})) != digest(compiled)
    assert at.Function(compiled, {"k": [1]}, args=(0,)).plan().builder is not None
