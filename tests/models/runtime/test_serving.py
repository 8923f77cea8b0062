"""Threads, forks, and memory over many calls."""

import ctypes
import gc
import os
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from aiotune import models
from aiotune.core import machine
from tests.models.runtime import programs
from tests.models.runtime.programs import (
    Builder,
    N,
    assert_sums,
    floats,
    needs_linux,
    resident_bytes,
)

needs_two_cores = pytest.mark.skipif(machine.usable_cores() < 2, reason="needs two cores")


def workers():
    tasks = Path("/proc/self/task").iterdir()
    return [int(task.name) for task in tasks if name_of(task) == "aiotune"]


def name_of(task):
    try:
        return (task / "comm").read_text().strip()
    except OSError:  # The thread has ended.
        return None


def synchronising(kernel, items, threads):
    builder = Builder()
    builder.output("y", builder.call(kernel, builder.input("x", 2, dtype="int64"), sizes=[items]))
    return builder.load(threads=threads)


def with_large_workspace():
    builder = Builder()
    builder.input("x", N, 0)
    large = builder.call("fill", sizes=[N, 7])
    return builder.output("y", builder.call("add", large, large, sizes=[1]))


def rows(count):
    return {"x": np.empty((count, 0), np.float32)}


def test_calls_from_many_threads_run_at_once():
    model, meeting = synchronising("meet", 1, 2), np.array([0, 6])
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda _: model(x=meeting)[0].all(), range(6)))


def test_concurrent_calls_at_different_sizes_are_right():
    model = programs.reversed_sum().load(threads=2)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: assert_sums(model, seed * 7919 % 30_000, seed), range(400)))


@needs_two_cores
def test_a_kernel_runs_on_two_threads_even_after_they_have_slept():
    model = synchronising("meet", 2, 2)
    for pause in 0, 0, 0.05:
        time.sleep(pause)
        assert model(x=np.array([0, 2]))[0].all()


@needs_two_cores
def test_work_is_stolen_from_a_thread_that_stalls():
    assert synchronising("stall", 320, 2)(x=np.array([0, 0]))[0].all()


@needs_two_cores
@needs_linux
def test_idle_workers_sleep():
    assert_sums(programs.reversed_sum().load(threads=2))

    def activity():
        return [Path(f"/proc/self/task/{worker}/status").read_text() for worker in workers()]

    for _ in range(100):
        time.sleep(0.05)
        if all("S (sleeping)" in status for status in activity()):
            break
    switches = [status.partition("voluntary_ctxt")[2] for status in activity()]
    time.sleep(0.2)
    assert all("S (sleeping)" in status for status in activity())
    assert switches == [status.partition("voluntary_ctxt")[2] for status in activity()] != []


@needs_two_cores
@needs_linux
def test_one_pool_serves_every_library_and_follows_affinity_and_forks():
    programs.reversed_sum().write("first.so", threads=2)
    synchronising("meet", 2, 2)
    programs.with_piece(floats(9)).write("piece.so", threads=2)
    script = """
        import gc, pathlib, signal, warnings

        def count_workers():
            names = pathlib.Path("/proc/self/task").glob("*/comm")
            return [name.read_text() for name in names].count("aiotune\\n")

        def meets():
            return bool(second(x=np.array([0, 2]))[0].all())

        warnings.simplefilter("ignore")
        ones, cores = np.ones(999, "f"), os.sched_getaffinity(0)
        first, second, piece = map(models.load, ["first.so", "m.so", "piece.so"])
        os.sched_setaffinity(0, [min(cores)])
        first(a=ones, b=ones)
        print(count_workers())
        os.sched_setaffinity(0, cores)
        first(a=ones, b=ones)
        print(meets(), count_workers())
        del first
        gc.collect()
        print(meets(), count_workers(), flush=True)
        (before,) = piece(ids=np.arange(9))
        if not (child := os.fork()):
            signal.alarm(20)
            print(meets(), count_workers(), np.array_equal(piece(ids=np.arange(9))[0], before))
            sys.exit()
        print(os.waitpid(child, 0)[1], meets())
    """
    assert programs.in_new_process(script).splitlines() == [
        "0",
        "True 1",
        "True 1",
        "True 1 True",
        "0 True",
    ]


@needs_linux
def test_a_thread_for_each_request_leaks_nothing():
    model = with_large_workspace().load(threads=2)

    def serve(requests):
        for _ in range(requests):
            thread = threading.Thread(target=model, args=[rows(100_000)])
            thread.start()
            thread.join()
        return len(workers()), resident_bytes()

    before, after = serve(20), serve(300)
    assert after[0] == before[0]
    assert after[1] - before[1] < 4 << 20


def test_memory_follows_the_sizes_in_use():
    model = with_large_workspace().load()
    model(rows(1))
    start = resident_bytes()
    for size, calls in (100 << 20, 1), (40 << 20, 64):
        model(rows(size // 4))
        assert resident_bytes() - start > 0.9 * size
        assert [model(rows(1))[0] for _ in range(calls)] == [14] * calls
        assert resident_bytes() - start < 8 << 20


def test_the_workspaces_of_a_burst_are_given_up():
    builder = with_large_workspace()
    meeting = builder.input("meeting", 2, dtype="int64")
    model = builder.output("met", builder.call("meet", meeting, sizes=[1])).load()
    start, burst = resident_bytes(), rows(4 << 20) | {"meeting": np.array([0, 4])}
    with ThreadPoolExecutor(4) as pool:
        assert all(met for _, met in pool.map(model, [burst] * 4))
    assert resident_bytes() - start > 56 << 20
    for _ in range(600):
        model(rows(1), meeting=np.array([0, 0]))
    assert resident_bytes() - start < 8 << 20


def test_the_memory_of_a_large_output_is_given_up():
    builder = Builder()
    builder.input("x", N, 0)
    model = builder.output("y", builder.call("fill", sizes=[N, 7])).load()
    start = resident_bytes()
    for size, calls in (100 << 20, 1), (40 << 20, 10):
        model(rows(size // 4))
        for _ in range(calls):
            model(rows(1))
        assert resident_bytes() - start < 8 << 20


@needs_linux
def test_dropping_a_model_frees_it():
    path = programs.look_up(floats(1_000_000)).write()

    def use():
        models.load(path)(ids=np.arange(100_000))
        maps = Path("/proc/self/maps").read_text()
        return maps.count("memfd:aiotune"), str(path) in maps, len(os.listdir("/proc/self/fd"))

    gc.collect()
    before, resident = use(), resident_bytes()
    assert [use() for _ in range(20)] == [before] * 20
    assert not before[1]
    assert resident_bytes() - resident < 4 << 20


@needs_linux
def test_the_name_of_loaded_code_leads_to_that_code_as_backtraces_need():
    model = models.load(programs.look_up(floats(10)).write())
    name = model._library._library._name
    with open("other", "wb"):
        assert Path(name).read_bytes().startswith(b"\x7fELF")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constant is x86's")
@needs_linux
def test_the_callers_rounding_neither_changes_nor_counts():
    builder, libm, upward = Builder(), ctypes.CDLL("libm.so.6"), 0x800
    model = builder.output("y", builder.call("add", builder.input("a", N), builder.input("b", N)))
    model, ones = model.load(threads=2), np.ones(50_000, "f")
    tiny = ones * np.float32(1e-20)
    libm.fesetround(upward)
    try:
        (y,), mode = model(a=ones, b=tiny), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert (mode, set(y)) == (upward, {1})
