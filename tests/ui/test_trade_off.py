"""The report's plot of latency against error, in a real browser."""

from pathlib import Path

import pytest

from aiotune.records.trade_off import LayerTrade, MixPoint, TradeOff
from aiotune.ui.report import History, render
from tests.records.sample_records import HOSTILE, searched, task_key, write_run
from tests.ui.browsing import browser_fixture, facts, overflows, rows, visit

pytest.importorskip("playwright.sync_api")

browser = browser_fixture()

RECORDS = Path("records")
LAYERS = [
    LayerTrade(HOSTILE, "int8", "per row", 0.006, 0.02),
    LayerTrade("dense 8>8", "float32", "per row", -0.001, None),
]
MIXES = [MixPoint(0, 0.01, 0, False), MixPoint(1, 0.004, 0.02, False)]
TRADE_OFF = TradeOff(0.05, 0.025, 0.004, 0.01, True, 8, 8, LAYERS, MIXES)


def test_the_page_plots_the_mix_and_lists_each_layer(browser):
    RECORDS.mkdir()
    write_run(RECORDS, *searched(task_key("k"), 5))
    TRADE_OFF.save(RECORDS, "m")
    page = Path("report.html").absolute()
    page.write_bytes(render(History(RECORDS, pytest.fail), "records", []).encode())
    with visit(browser, page.as_uri(), viewport={"width": 400, "height": 800}) as shown:
        figures = {"Latency": "4.00 ms", "Error": "0.025", "Layers in int8": "1"}
        assert facts(shown, ".trade-off") == figures
        assert rows(shown, ".trade-off") == [
            [HOSTILE, "int8", "per row", "6.00 ms", "0.02"],
            ["dense 8>8", "float32", "per row", "nothing", "–"],  # noqa: RUF001
        ]
        plain, written, limit = (
            shown.locator(f".trade-off svg {mark}").first.bounding_box()
            for mark in (".step", ".written", ".limit")
        )
        assert plain["x"] < written["x"] < limit["x"] and plain["y"] < written["y"]
        assert not overflows(shown)


@pytest.mark.parametrize("text", ["{", "[]", '{"layers": 3}', '{"error": NaN}'])
def test_a_damaged_file_is_skipped_with_a_warning(text):
    TRADE_OFF.save(RECORDS, "whole")
    (RECORDS / "precision" / "torn.json").write_text(text)
    warnings = []
    assert History(RECORDS, warnings.append).trade_offs == {"whole": TRADE_OFF}
    assert len(warnings) == 1 and "torn.json is damaged" in warnings[0]
