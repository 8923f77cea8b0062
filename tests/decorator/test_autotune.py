"""`autotune`, with real workers. Configs differ in how long they sleep, so the winner is known."""

import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from tests.helpers import WINDOWS, SharedLog, python, wait_until, write

QUICK = {"strategy": "grid", "confirm": False, "timing": at.Timing(repeat=1)}


def recorded_statuses(knob, records="records"):
    from aiotune.records.index import RecordIndex
    from aiotune.records.reducer import Reducer

    index = RecordIndex(Path(records))
    tasks = {version.key.task for version in index.reduce_all(print).versions.values()}
    versions = Reducer(index.read_tasks(tasks, print)).versions.values()
    index.close()
    return {r.trial.config[knob]: r.trial for version in versions for _, r in version.outcomes()}


async def test_arguments_that_are_written_are_checked_and_change_once():
    """It is called inside a running loop, and from several threads."""

    @at.autotune(
        {"way": ["refuses", "slow", "fast", "idle", "forgets_list", "spoils_input"]},
        key=lambda x: {"n": x.size},
        records="records",
        scratch=["room"],
        **QUICK,
    )
    def add(x, y, seen, room, scale=1.0, *, way):
        assert y.strides == (16,)
        if way == "refuses":
            raise at.InvalidConfig
        time.sleep({"slow": 0.02, "fast": 0.001}.get(way, 0))
        y += scale * x * (way != "idle")
        x += way == "spoils_input"
        seen += [] if way == "forgets_list" else [1]
        room[:] = len(way)
        return way if os.getpid() == host else None

    def call(_):
        x, whole, seen = np.arange(1.0, 33.0), np.zeros(64), []
        way = add(x, whole[::2], seen, room=np.zeros(2), scale=2.0)
        assert (x == np.arange(1, 33)).all() and (whole[::2] == 2 * x).all() and seen == [1]
        return way

    host = os.getpid()
    with ThreadPoolExecutor(4) as pool:
        others = pool.map(call, range(4))
        assert {call(0), *others} == {"fast"}
    trials = recorded_statuses("way")
    errors = {way: trial.error.split()[0] for way, trial in trials.items() if trial.error}
    assert errors == {
        "refuses": "InvalidConfig",
        "idle": "y",
        "forgets_list": "seen",
        "spoils_input": "x",
    }
    assert len([*Path("records").glob("*.jsonl")]) == 2  # One for each config tried as the default.


PROGRAM = """
    import os, sys, time
    import numpy as np
    import aiotune as at

    def fits(leaf, n):
        return leaf <= n

    class Summer:
        @at.autotune(
            at.Space({"leaf": [1, 8, 64]}, where=[fits]), key=lambda x: {"n": len(x)},
            records="records", strategy="grid", confirm=False, timing=at.Timing(repeat=1),
        )
        def total(self, x, *, leaf):
            print(os.getpid(), leaf, len(x), file=open("calls", "a"))
            if len(x) <= leaf or not IS_WORKER():
                return self.pause() + int(x.sum())
            return self.total(x[: len(x) // 2]) + self.total(x=x[len(x) // 2 :])

        def pause(self):
            time.sleep(0.002)
            return 0

    IS_WORKER = lambda: "worker_main" in " ".join(sys.orig_argv)
    if not IS_WORKER():
        for n in map(int, os.environ["SIZES"].split()):
            x = np.random.default_rng().integers(9, size=n)
            assert Summer().total(x) == x.sum()
"""


def run_program(*words, sizes, **variables):
    """The leaf of each call in the program's own process, and the calls in its workers."""
    Path("calls").unlink(missing_ok=True)
    done = python(*words, env=os.environ | {"SIZES": sizes, **variables})
    assert done.returncode == 0, done.stderr
    calls = [tuple(map(int, line.split())) for line in Path("calls").read_text().splitlines()]
    host = calls[-1][0]
    return [c[1] for c in calls if c[0] == host], {c[1:] for c in calls if c[0] != host}


def test_a_later_process_finds_the_winner_by_the_key_and_the_code():
    write("program.py", PROGRAM)
    served, in_workers = run_program("program.py", sizes="8 8")
    assert served == [8, 8]
    assert in_workers == {(8, 8), (1, 8), (1, 4), (1, 2), (1, 1)}
    assert run_program("program.py", sizes="8") == ([8], set())
    # With tuning off, a new key gets the guess where that is valid, and else the first config.
    assert run_program("program.py", sizes="8 9 4", AIOTUNE_BACKGROUND="0") == ([8, 8, 1], set())
    # Another method has changed. The module now tunes while it is being imported.
    write("program.py", PROGRAM.replace("0.002", "0.003"))
    served, in_workers = run_program("-c", "import program", sizes="8")
    assert served == [8] and (1, 1) in in_workers


def test_the_background_serves_the_default_and_then_the_winner():
    log = SharedLog(Path("calls").absolute())

    @at.autotune({"pause": [0.02, 0.0]}, key=["x"], background=True, **QUICK)
    def double(x, pause=0.02):
        log.write(x[0])
        time.sleep(pause)
        x *= 2
        return pause if os.getpid() == host else None

    host, x = os.getpid(), np.full(1, 21)
    assert double(x) == 0.02 and x[0] == 42
    wait_until(lambda: double(np.full(1, 7)) == 0.0)
    wait_until(lambda: "aiotune" not in [thread.name for thread in threading.enumerate()])
    assert log.lines().count("21") > 2 and "42" not in log.lines()


@pytest.mark.skipif(WINDOWS, reason="it forks")
def test_a_program_may_fork_and_exit_while_it_is_tuned():
    program = """
        import os, time, warnings
        import aiotune as at
        warnings.simplefilter("ignore", DeprecationWarning)

        @at.autotune({"k": [1, 2]}, key=["n"], records="records", background=True)
        def hang(n, k):
            if os.getpid() not in ours:
                open(f"worker-{n}-{os.getpid()}", "w").close()
                time.sleep(45)

        def until_tuning(n):
            hang(n)
            while not any(name.startswith(f"worker-{n}") for name in os.listdir()):
                time.sleep(0.02)

        ours = [os.getpid()]
        until_tuning(1)
        os.environ["AIOTUNE_LOCK_DIR"] = os.getcwd()  # The parent's worker has the CPU's lock.
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            ours.append(os.getpid())
            until_tuning(2)
    """
    from tests.helpers import is_alive

    done = python(write("program.py", program))
    assert (done.returncode, done.stderr) == (0, "")
    workers = [path.name.split("-")[2] for path in Path().glob("worker-*")]
    assert len(workers) == 2 and not any(map(is_alive, workers))
    assert len([*Path("records/.claims").glob("*.unfinished")]) == 2


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_an_output_that_holds_the_answer_hides_no_fault(dtype):
    @at.autotune({"step": [1, 2]}, key=["x"], records="records", **QUICK)
    def double(x, y, step):
        y[::step] = 2 * x[::step]

    x = np.arange(40, dtype=dtype)
    double(x, 2 * x)
    assert recorded_statuses("step")[2].status == "wrong_answer"


def test_a_function_that_never_works_raises():
    @at.autotune({"k": [1]}, key=[], **QUICK)
    def broken(k):
        raise KeyError("no such thing")

    with pytest.raises(at.TuningError, match="no such thing"):
        broken()


def test_an_argument_that_cannot_be_copied_is_named():
    tuned = at.autotune({"k": [1]}, key=[], **QUICK)(lambda x, guard, k: x)
    with pytest.raises(at.InputError, match=r"because `guard` \(a _thread.lock\) cannot"):
        tuned(1, threading.Lock())


@pytest.fixture
def no_tuning(monkeypatch):
    monkeypatch.setenv("AIOTUNE_BACKGROUND", "0")


def echo(x, n=3, *rest, a, b, **more):
    return a, b


SPACE = at.Space({"a": [1, 2, 3, 4, 5], "b": [7, 8]}, where=["a == n"])


@pytest.mark.parametrize(
    "key",
    [
        ["n"],
        ["x", "n"],
        lambda n: {"n": n},
        lambda x, *, n: {"n": np.int64(n), "shape": [*x.shape], "dtype": x.dtype},
        lambda first, second=3: {"n": second},
        lambda x, n=3, *rest, **more: {"n": n},
    ],
)
def test_every_form_of_call_has_the_same_key(key, no_tuning):
    tuned, x = at.autotune(SPACE, key=key)(echo), np.zeros(2)
    for _ in range(2):
        assert tuned(x) == tuned(x=x) == (3, 7)
        assert tuned(x, 2) == tuned(n=2, x=x) == tuned(x, 2, "more", also=1) == (2, 7)
        assert tuned(x, 4, b=9) == (4, 9) and tuned(x, a=0, b=0) == (0, 0)


def test_a_list_of_configs_is_a_space_of_only_those():
    from aiotune.decorator.config_list import as_space_or_list

    configs = [{"a": 1, "b": [2, 2]}, {"a": 2, "b": [1, 4]}, {"a": 2, "b": [2, 2]}]
    assert sorted(as_space_or_list(configs), key=str) == configs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "n"}, "key is a list of argument names"),
        ({"key": ["a"]}, "'a' is both a knob and in the key"),
        ({"key": lambda n: {"n": n, "b": 1}}, "'b' is both a knob and a key"),
        ({"key": lambda n: n}, "key must give a dict"),
        ({"key": lambda n: {"n": object()}}, "the key's 'n' holds"),
        ({"key": lambda n: {"n": n, f"k{n}": 0}}, "must have the same keys"),
        ({"key": lambda p, q, r: {}}, r"key takes \(p, q, r\)"),
        ({"key": ["n", "absent"]}, "the key needs 'absent'"),
        ({"key": lambda n: {"n": 100}}, "No config is valid for the workload"),
        ({"default": {"a": 1}}, "gives no value for b"),
        ({"seconds": -1}, "seconds must be"),
        ({"space": [{"a": 1}, {"b": 1}]}, "gives no value for b"),
    ],
)
def test_bad_input_is_explained(options, message, no_tuning):
    with pytest.raises(at.InputError, match=message):  # noqa: PT012
        tuned = at.autotune(**{"space": SPACE, "key": ["n"]} | options)(echo)
        tuned(0, 1)
        tuned(0, 2)


@at.autotune({"k": [5]}, key=[])
def importable(k):
    """Its docstring."""
    return k


def test_it_passes_for_the_function(no_tuning):
    import pickle

    from aiotune.tasks.fingerprint import digest

    before = digest(functools.partial(importable))
    assert pickle.loads(pickle.dumps(importable)) is importable
    assert (importable(), importable.__name__) == (5, "importable")
    assert importable.__doc__ == "Its docstring."
    assert digest(functools.partial(importable)) == before
