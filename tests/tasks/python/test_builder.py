"""The build phase of a `Function`."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.process.torch_compiled import compile_again, compile_arguments
from aiotune.tasks.fingerprint import digest
from tests.helpers import SharedLog, statuses, tune_one, write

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


# A FAKE of Triton, whose compiler takes as long as it is told to, and has a cache on disk.
FAKE_TRITON = """
    import os, time
    class JITFunction:
        def run(self, *, grid, warmup, seconds, crashes):
            if not os.path.exists(cached := f"compiled-{seconds}"):
                time.sleep(seconds)
                open(cached, "w").close()
            if crashes and not warmup:
                os.abort()
"""


async def test_compiling_counts_against_build_timeout_and_running_does_not(monkeypatch, tmp_path):
    (tmp_path / "triton/runtime").mkdir(parents=True)
    write(tmp_path / "triton/__init__.py", "")
    write(tmp_path / "triton/runtime/jit.py", FAKE_TRITON)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def launch(way):
        from triton.runtime.jit import JITFunction

        seconds = {"slow": 1.1, "endless": 45}.get(way, 0)
        JITFunction().run(grid=(1,), warmup=False, seconds=seconds, crashes=way == "crashes")

    task = at.Function(launch, {"way": ["crashes", "slow", "endless"]})
    result = await tune_one(task, build_timeout=2.5, run_timeout=1, **QUICK | {"workers": 2})
    assert statuses(result, "way") == {"crashes": "crashed", "slow": "ok", "endless": "timeout"}
    assert sum("build_timeout" in (trial.error or "") for trial in result.trials) == 1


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
