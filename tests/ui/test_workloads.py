"""One name with many workloads, in the progress, a notebook, a DataFrame and the report."""

import math
import re
from pathlib import Path

import pytest

import aiotune as at
from aiotune.core.trial import Status, Trial
from aiotune.engine.options import Options, as_tasks
from aiotune.records.trial_table import TrialTable
from aiotune.ui.notebook import as_html
from aiotune.ui.progress import ProgressState
from aiotune.ui.report import History, render
from aiotune.ui.terminal import PlainProgress
from aiotune.ui.workload_figures import MeanCost, WorkloadBest, pooled_losses
from tests.records.sample_records import HOSTILE, task_key, tried, write_run
from tests.ui.browsing import browser_fixture, facts, overflows, rows, visit

browser = browser_fixture()


def worked(cost, **config):
    return Trial(config, Status.OK, cost)


def test_a_mean_is_geometric_and_weighted_unless_a_cost_has_no_logarithm():
    mean = MeanCost.of([WorkloadBest(3, 2.0, 8.0, 4.0), WorkloadBest(1, 32.0, 8.0)])
    assert (mean.cost, mean.flops, mean.speedup) == pytest.approx((4, 8, 2))
    assert (mean.kind, mean.with_default) == ("geometric mean", 1)
    mean = MeanCost.of([WorkloadBest(3, -2.0), WorkloadBest(1, 2.0)])
    assert (mean.kind, mean.cost) == ("mean", -1)


def test_pooled_losses_ignore_each_workloads_scale():
    tables = [[worked(1), worked(2), Trial({}, Status.CRASHED)], [worked(900), worked(100)]]
    assert pooled_losses(tables, False) == [0.25, 0.75, None, 0.75, 0.25]
    assert pooled_losses(tables, True) == [0.75, 0.25, None, 0.25, 0.75]


def test_progress_has_one_row_for_a_group_and_few_lines(capsys):
    workloads = [{"n": n} for n in range(1000)]
    task = at.Objective(lambda x, n: x, {"x": range(9)}, name="g", workloads=workloads)
    state = ProgressState(as_tasks(task), Options.of({}))
    display = PlainProgress(state)
    recorded = [4.0, *[None] * 999]
    fields = {"g": 1}, {"g": None}, {"g": 0}, {"g": "cpu"}, {"g": workloads}, {"g": recorded}
    display.handle_event(at.RunStarted(1, 0, *fields))
    (row,) = state.rows.values()
    assert (row.label, row.format_best(brief=True)) == ("g (1,000 workloads)", "mean 4, 1 of 1,000")
    failure = Trial({"x": 0}, Status.RUN_ERROR, error="no")
    for workload in workloads[1:]:
        display.handle_event(at.TrialFinished(2, 1, "g", failure, None, "cpu", workload))
        display.handle_event(at.TrialFinished(2, 1, "g", worked(4.0, x=1), 4.0, "cpu", workload))
    best = 4 / 2**1000
    display.handle_event(at.TrialFinished(2, 9, "g", worked(best, x=2), best, "cpu", {"n": 5}))
    for workload in workloads:
        display.handle_event(at.RaceStarted(2, 9, "g", [{}, {}], "cpu", workload))
    assert [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines()] == [
        "resumed 1 trial from the records",
        "g (n=1) trial 2: run_error at x=0: no",
        "g (1,000 workloads): geometric mean 2",
        "2,000/9,000 trials, 999 failed, 0:32 left",
        "g (1,000 workloads): racing the finalists",
    ]


def test_a_notebooks_table_names_workloads_and_keeps_a_row_for_every_name():
    def result(name, **workload):
        return at.TaskResult(name=name, workload=workload, config={"x": 1}, cost=2.0), None

    shown = as_html([*(result("many", n=n) for n in range(300)), result("last")])
    assert ">n=98<" in shown and ">n=99<" not in shown and ">last<" in shown
    assert "201 more workloads" in shown and "result[name, workload]" in shown


def test_a_table_gets_a_column_for_each_entry_of_a_group_alone():
    trials = [worked(1.0, x=1)]
    alone = [(task_key("a", {"size": 1}), trials)]
    assert TrialTable(alone, entries=True).heading == TrialTable(alone).heading
    group = [(task_key("b", {"n": n, "cost": -n, "x": 7}), trials) for n in (1, 2)]
    table = TrialTable([*alone, *group], entries=True)
    assert table.heading[-3:] == ["n", "workload:cost", "workload:x"]
    assert [row[-3:] for row in table.rows()] == [[None] * 3, [1, -1, 7], [2, -2, 7]]


def test_records_that_no_rule_fits_still_make_a_report():
    records = Path("records")
    records.mkdir()
    keys = [task_key("failing", {"n": n}) for n in range(2)]
    write_run(records, *(tried(key, "no", x=1) for key in keys))
    keys = [task_key("huge", {"n": 10 ** (70 * n)}) for n in range(6)]
    write_run(
        records, *(tried(key, abs(x - n) + 1.0, x=x) for n, key in enumerate(keys) for x in (0, 5))
    )
    page = render(History(records, pytest.fail), "title", [])
    assert "No config of failing has worked" in page and page.count('"variants":{') == 2


def test_the_report_maps_workloads_by_variant(browser):
    """Tile 1 is best up to n=4 and tile 2 beyond, by factors of 4 and 2. Nothing works at n=9."""

    def trials(n, kind):
        key = task_key(HOSTILE, {"n": n, "kind": kind})
        costs = {1: 1.0, 2: 4.0} if n <= 4 else {1: 2.0, 2: 1.0} if n < 9 else {1: "no"}
        return [tried(key, cost, tile=tile) for tile, cost in costs.items()]

    records, page = Path("records"), Path("report.html").absolute()
    records.mkdir()
    write_run(
        records, *(r for n in range(1, 9) for kind in ("a", HOSTILE) for r in trials(n, kind))
    )
    write_run(records, *trials(9, "a"))  # A later run's workload joins the rest.
    page.write_bytes(render(History(records, pytest.fail), "title", []).encode())
    with visit(browser, page.as_uri(), viewport={"width": 380, "height": 800}) as page:
        assert facts(page, ".overview")["Workloads"] == "17" and not overflows(page)
        assert "Estimated latency" not in facts(page, ".overview")
        assert facts(page, ".variants")["Loss on tuned workloads"] == "0.0%"
        tile_of = {row[0][0]: row[0][-1] for row in rows(page, ".variants")}
        tiles = page.locator(".map .tile")
        titles = tiles.evaluate_all("tiles => tiles.map(tile => [tile.title, tile.textContent])")
        served = [(int(re.match(r"n=(\d)", title)[1]), tile_of.get(text)) for title, text in titles]
        expected = [(n, "1" if n <= 4 else "2") for n in range(1, 9)] * 2 + [(9, None)]
        assert sorted(served) == sorted(expected)

        page.get_by_role("button", name="1 variant").click()
        assert rows(page, ".variants") == [["0tile=1", "16", "100%"]]
        assert facts(page, ".variants")["Loss on tuned workloads"] == f"{math.sqrt(2) - 1:.1%}"
        page.get_by_label("Across").select_option("kind")
        assert page.locator(".tick.below").all_text_contents() == [HOSTILE, "a"]
        assert page.get_by_label(re.compile("^Up")).input_value() == "n"
        page.get_by_title("n=7, kind='a' ·").click()
        assert page.locator(".task .about").inner_text().startswith("n=7, kind='a'")
