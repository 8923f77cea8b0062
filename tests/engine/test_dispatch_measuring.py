"""What `Result.dispatch` measures, where trials were stopped early or a teardown fails."""

import contextlib
from pathlib import Path

import aiotune as at

WORKLOADS = [{"n": 1}, {"n": 9}]


def epochs(x, n):
    for step in range(1, 13):
        yield 2 ** ((x - n) ** 2 / 8) * (1 + 1 / step)


def test_a_config_that_was_stopped_everywhere_may_be_the_best_single_variant():
    task = at.Objective(epochs, {"x": [1, 9, 2, 8, 3, 7, 5]}, workloads=WORKLOADS, name="f")
    result = at.tune_sync(task, strategy="grid", workers=1)
    trials = [trial for workload in WORKLOADS for trial in result["f", workload].trials]
    assert [trial.status for trial in trials if trial.config == {"x": 5}] == ["stopped"] * 2
    dispatch = result.dispatch("f", variants=1)
    assert not dispatch.unchecked
    assert [*map(dispatch.get, WORKLOADS)] == [{"x": 5}] * 2


def test_nothing_more_is_measured_once_a_teardown_has_failed(caplog):
    folder = Path.cwd()

    @contextlib.contextmanager
    def server(x):
        yield
        if (folder / "stuck").exists():
            with (folder / "stuck").open("a") as file:
                file.write("left")
            raise RuntimeError("stuck")

    task = at.Objective(
        lambda x, n: 100 / (1 + 9 * x),
        {"x": range(99)},
        workloads=WORKLOADS,
        around=server,
        name="f",
    )
    result = at.tune_sync(task, strategy="grid", trials=3, workers=1)
    (folder / "stuck").touch()
    assert result.dispatch("f", variants=1).configs == [{"x": 0}]  # Only that ran on both.
    assert (folder / "stuck").read_text() == "left" and "no more can be measured" in caplog.text
