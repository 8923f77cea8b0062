"""The report's plot of a front, and its view of stopped trials, in a real browser."""

from pathlib import Path

import pytest

from aiotune.core.trial import Status, Trial
from aiotune.records.record import Record
from aiotune.ui.report import History, render
from tests.records.sample_records import HOSTILE, task_key, tried, write_run
from tests.ui.browsing import browser_fixture, overflows, rows, visit

pytest.importorskip("playwright.sync_api")

browser = browser_fixture()


def report_of(*records):
    write_run(Path("records"), *records)
    page = Path("report.html").absolute()
    page.write_bytes(render(History(Path("records"), pytest.fail), "records", []).encode())
    return page.as_uri()


def test_a_front_is_plotted_by_any_two_objectives(browser):
    key = task_key("pack", objectives={"time": "min", HOSTILE: "max", "level": "max"})

    def packed(level, seconds, ratio):
        metrics = {"time": seconds, HOSTILE: ratio}
        return Record(
            key, Trial({"level": level, "as": HOSTILE}, Status.OK, seconds, metrics=metrics)
        )

    report = report_of(packed(9, 0.004, 2), packed(1, 0.009, 1), packed(5, 0.002, 3))
    with visit(browser, report, viewport={"width": 400, "height": 800}) as page:
        assert [row[:4] for row in rows(page, ".front")] == [
            [f"level=5, as={HOSTILE!r}", "2.00 ms", "3", "5"],
            [f"level=9, as={HOSTILE!r}", "4.00 ms", "2", "9"],
        ]
        circles = page.locator(".front circle")
        quick, slow = (circle.bounding_box() for circle in circles.all())
        assert quick["x"] < slow["x"] and quick["y"] < slow["y"]
        assert page.locator(".front path.other").get_attribute("d").count("M") == 1
        page.get_by_label("Up", exact=True).select_option(label="level")
        page.get_by_text("level (higher is better)").wait_for()
        quick, slow = (circle.bounding_box() for circle in circles.all())
        assert quick["y"] > slow["y"]
        circles.last.click()
        assert page.locator(".front tr.chosen").text_content().startswith("level=9")
        assert not overflows(page)


def test_a_stopped_trial_is_no_failure(browser):
    key = task_key("train", timed=False)
    stopped = Record(key, Trial({"x": 2}, Status.STOPPED, curve=[[3, 0.5]], estimate=0.4))
    with visit(browser, report_of(tried(key, 0.1, x=1), stopped)) as page:
        assert "none failed, 1 stopped early" in page.locator(".task .facts").text_content()
        assert "None failed." in page.locator(".failures").text_content()
        page.locator("canvas").press("End")
        assert "stopped early, at step 3" in page.locator(".picked").text_content()
