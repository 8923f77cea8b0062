"""The ways in which people start Python, and what the host process imports."""

import asyncio
import importlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import aiotune as at
from tests.helpers import (
    STRAY_SECONDS,
    WINDOWS,
    python,
    statuses,
    trial_at,
    tune_one,
    wait_until,
    write,
)

SCRIPT = """
import asyncio, functools, sys
import aiotune as at
print("top level ran")
offset = 3
@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
def make(scale):
    return lambda x: abs(fib(x) * scale - offset - 13)
space = at.Space({"x": range(40)}, lambda x: x >= offset)
result = asyncio.run(at.tune(at.Objective(make(2), space, name="f")))
print(result["f"].config, sorted({"xgboost", "numpy"} & set(sys.modules)))
"""


@pytest.mark.parametrize("way", ["file", "-c", "stdin", *([] if WINDOWS else ["uvloop"])])
def test_closures_work_with_no_main_guard_and_the_host_stays_light(way):
    script = SCRIPT.replace("asyncio", "uvloop") if way == "uvloop" else SCRIPT
    words = {"-c": ["-c", script], "stdin": ["-"]}.get(way) or [write("script.py", script)]
    done = python("-W", "error", *words, input=script)
    assert (done.stdout, done.stderr) == ("top level ran\n{'x': 6} []\n", "")


def test_importing_the_package_and_every_name_brings_in_nothing_heavy():
    done = python("-c", "from aiotune import *; import sys; print(*sys.modules)")
    loaded = set(done.stdout.split())
    assert "aiotune.engine.engine" in loaded
    assert not loaded & {"numpy", "xgboost", "rich"}


def test_modules_beside_the_script_or_loaded_from_a_file_reach_the_workers(tmp_path):
    (tmp_path / "far").mkdir()
    write(tmp_path / "sibling.py", "def cost(x): return x")
    write(tmp_path / "far/plugin.py", "def helper(x): return -x\ndef cost(x): return helper(x)")
    write("struct.py", "raise ImportError('the working folder shadowed the standard library')")
    script = f"""
        import asyncio, importlib.util, sys
        import aiotune as at, sibling
        spec = importlib.util.spec_from_file_location("plugin", {str(tmp_path / "far/plugin.py")!r})
        plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)
        tasks = [at.Objective(m.cost, {{"x": [1, 2]}}, name=m.__name__) for m in (sibling, plugin)]
        print([task.cost for task in asyncio.run(at.tune(tasks)).values()])
    """
    done = python(write(tmp_path / "script.py", script))
    assert (done.stdout, done.stderr) == ("[1.0, -2.0]\n", "")


def test_a_loaded_library_is_named_as_the_thing_that_cannot_travel():
    script = """
        import asyncio, ctypes, os, aiotune as at
        libc = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
        asyncio.run(at.tune(at.Objective(lambda x: libc.abs(x), {"x": [1]})))
    """
    assert "lambda's global `libc` (a ctypes.CDLL)" in python(write("script.py", script)).stderr


class Fragile:
    def __reduce__(self):
        return int, ("not a number",)


async def test_an_object_that_pickles_but_does_not_load_is_reported():
    fragile = Fragile()
    with pytest.raises(at.InputError, match="cannot unpickle it: ValueError"):
        await at.tune(at.Objective(lambda x: fragile, {"x": [1]}))


async def test_a_warm_engine_notices_an_edited_module_and_a_changed_environment(monkeypatch):
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    source = "import os\ndef cost(x): return {} + int(os.environ.get('EXTRA', 0))"
    write("edited.py", source.format(1))
    module = importlib.import_module("edited")
    async with at.Engine() as engine:

        async def cost():
            return (await engine.start(at.Objective(module.cost, {"x": [1]})).result())["cost"].cost

        assert await cost() == 1
        write("edited.py", source.format(20))
        importlib.reload(module)
        assert await cost() == 20
        monkeypatch.setenv("EXTRA", "300")
        assert await cost() == 320


def test_a_constraint_that_blocks_does_not_keep_the_process_alive():
    script = """
        import asyncio, time, aiotune as at
        stuck = lambda x: time.sleep(45) or print("waited for", flush=True)
        asyncio.run(at.tune(at.Objective(lambda x: x, at.Space({"x": [1]}, stuck)), seconds=0.5))
    """
    done = python(write("script.py", script))
    assert "still being read" in done.stderr
    assert done.stdout == ""


def test_a_traceback_names_the_users_file_and_line():
    script = """
        import asyncio, aiotune as at
        def broken(x):
            return x / 0
        asyncio.run(at.tune(at.Objective(broken, {"x": [1]})))
    """
    error = python(write("script.py", script)).stderr.partition("TuningError: ")[2]
    assert 'script.py", line 4, in broken' in error
    assert "return x / 0" in error


class LoopThatCannotSpawn(asyncio.SelectorEventLoop):
    async def _make_subprocess_transport(self, *arguments, **options):
        raise NotImplementedError


def test_a_loop_that_cannot_spawn_tunes_all_the_same_and_leaves_no_thread():
    def cost(x, data=bytes(5_000_000)):
        if x == 1:
            os.write(2, b"flood" * 2_000_000 + b"last words")
            os._exit(7)
        return time.sleep(STRAY_SECONDS) if x == 2 else len(data) + x

    with asyncio.Runner(loop_factory=LoopThatCannotSpawn) as runner:
        result = runner.run(tune_one(at.Objective(cost, {"x": range(4)}), run_timeout=2, workers=4))
    assert statuses(result, "x") == {0: "ok", 1: "crashed", 2: "timeout", 3: "ok"}
    assert trial_at(result, x=1).error.endswith("last words")
    assert result.cost == 5_000_000
    wait_until(lambda: all(thread.name != "aiotune-pipe" for thread in threading.enumerate()))


@pytest.mark.skipif(WINDOWS, reason="there is no uvloop")
def test_uvloops_in_several_threads_tune_at_once():
    import uvloop

    def tune(offset):
        return uvloop.run(tune_one(at.Objective(lambda x: x + offset, {"x": range(4)}))).cost

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(tune, range(3))) == [0, 1, 2]


def test_workers_are_in_the_hosts_environment():
    task = at.Objective(lambda here: float(sys.prefix == here), {"here": [sys.prefix]})
    assert asyncio.run(tune_one(task)).cost == 1
