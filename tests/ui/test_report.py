"""`aiotune report`, and its page in a real browser."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest

import aiotune as at
from aiotune.records.record import RETRACTED
from aiotune.ui.report import History, render
from aiotune.ui.view_model import trial_rows
from tests.helpers import ROOT, aiotune, python
from tests.records.sample_records import HOSTILE, searched, task_key, tried, write_run
from tests.ui.browsing import browser_fixture, facts, overflows, rows, visit

expect = pytest.importorskip("playwright.sync_api").expect

browser = browser_fixture()

RECORDS = Path("records")


@pytest.fixture
def report(browser):
    def open_report(*runs, **options):
        RECORDS.mkdir(exist_ok=True)
        for records in runs:
            write_run(RECORDS, *records)
        page = Path("report.html").absolute()
        page.write_bytes(render(History(RECORDS, pytest.fail), HOSTILE, [HOSTILE]).encode())
        return visit(browser, page.as_uri(), **options)

    return open_report


def ring(page):
    """Return the centre of the ring that marks the picked trial."""
    box = page.locator(".ring").first.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_command_writes_one_file_and_warns_of_damage_without_importing_xgboost():
    write_run(RECORDS, *searched(task_key("k"), 40))
    (RECORDS / "torn.jsonl").write_text("not json\n")
    done = python(
        "-X", "importtime", "-m", "aiotune", "report", RECORDS, "-o", "new/r.html", "--json"
    )
    assert json.loads(done.stdout) == {"path": str(Path("new/r.html")), "tasks": 1, "trials": 40}
    assert os.listdir("new") == ["r.html"]
    assert "line 1 was skipped" in done.stderr
    assert "line 1 was skipped" in Path("new/r.html").read_text("utf-8")
    assert "aiotune.search.surrogate.sensitivity" in done.stderr and "xgboost" not in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["recrods"], "Did you mean 'records'?"),
        (["records", "-o", "records/run.jsonl"], "records may be lost"),
        (["records", "-o", "records/run.jsonl.gz"], "records may be lost"),
        (["records", "-o", "records/run.jsonl/r.html"], "Cannot write"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(args, message):
    shutil.copytree(ROOT / "tests/fixtures/records-v1", RECORDS)
    before = (RECORDS / "run.jsonl").read_bytes()
    done = aiotune("report", *args)
    assert done.returncode == 2 and message in done.stderr
    assert (RECORDS / "run.jsonl").read_bytes() == before


def test_past_their_budget_messages_keep_only_their_ends_but_each_cause_keeps_one_whole():
    messages = [f"{start}\n{'-' * 300}\ncause" for start in ("bad 0", "bad 1", "bad 2", "other")]
    trials = [tried(task_key("k"), message).trial for message in messages]
    kept = [message for _, _, message, _ in trial_rows(trials, 400)["failures"]]
    assert [*kept[:2], kept[3]] == [*messages[:2], messages[3]]
    assert kept[2].startswith("bad 2\n") and kept[2].endswith("\ncause") and len(kept[2]) <= 200


def test_a_raced_winner_is_shown_and_a_retracted_trial_is_a_failure(report):
    RECORDS.mkdir()
    shutil.copy(ROOT / "tests/fixtures/records-v1/with-race.jsonl", RECORDS)
    with report() as page:
        shown = facts(page, ".task")
        assert (shown["Best time"], shown["Speed-up"]) == ("2.20 ms", "2.00x")
        expect(page.locator(".task")).to_contain_text("95% interval 2.10 ms to 2.30 ms")
        expect(page.locator(".winner .settings")).to_have_text("k=3")
        expect(page.locator(".failures summary").first).to_contain_text("args[0] is wrong")


def test_names_values_and_compiler_output_stay_text_even_in_a_narrow_window(report):
    task, other = task_key(HOSTILE, {HOSTILE: HOSTILE}, HOSTILE), task_key("__proto__" * 50)
    configs = [{HOSTILE: HOSTILE * index, "__proto__": 2**70 + index} for index in (1, 2)]
    output = f"\x1b[1m{HOSTILE}\x1b[0m\n{HOSTILE * 5}\u2028\udc80"
    trials = [tried(task, 1.0, **configs[0]), tried(task, output, **configs[1])]
    with report([*trials, tried(other, 1.0)], viewport={"width": 360, "height": 700}) as page:
        assert page.title().startswith(HOSTILE)
        expect(page.locator(".task h2")).to_have_text(HOSTILE)
        expect(page.locator(".winner b")).to_have_text([repr(HOSTILE), str(2**70 + 1)])
        page.click(".failures summary")
        assert page.text_content(".failures .message").startswith(f"{HOSTILE}\n{HOSTILE * 5}")
        page.select_option(".controls select", f"by {HOSTILE}")
        page.press("canvas", "End")
        page.mouse.move(*ring(page))
        expect(page.get_by_role("tooltip")).to_contain_text(HOSTILE)
        assert not overflows(page)
        page.click("nav li:last-child button")
        expect(page.locator(".task h2")).to_have_text(other.name)
        assert not overflows(page)


def test_each_trial_is_a_point_that_the_pointer_or_the_keyboard_picks(report):
    records = list(searched(task_key("k"), 60))
    best = min(range(60), key=lambda index: records[index].trial.cost or 1)
    with report(records[:20], records[20:], color_scheme="dark") as page:
        page.press("canvas", "End")
        expect(page.locator(".picked")).to_contain_text("Trial 60")
        page.press("canvas", "ArrowUp")
        expect(page.locator(".picked")).to_contain_text(f"ID={best}")
        x, y = ring(page)
        page.press("canvas", "Escape")
        expect(page.locator(".picked")).to_be_empty()
        page.mouse.click(x + 1, y - 1)
        expect(page.get_by_role("tooltip")).to_contain_text(f"ID={best}")
        expect(page.locator(".picked")).to_contain_text(f"ID={best}")

        box = page.locator("canvas").bounding_box()
        alpha_at = "(c, [x, y]) => c.getContext('2d').getImageData(x, y, 1, 1).data[3]"
        assert page.locator("canvas").evaluate(alpha_at, [x - box["x"], y - box["y"]]) > 150

        page.click(".importance button >> nth=0")
        expect(page.locator(".controls select")).to_have_value("by TILE")
        assert ring(page) != (x, y)
        assert [row[3] for row in rows(page, ".runs")] == ["40", "20"]
        failed = sum(record.trial.cost is None for record in records)
        expect(page.locator(".failures summary b")).to_have_text([str(failed)])


def test_a_model_has_a_row_for_each_task_and_devices_are_kept_apart(report):
    layers = [
        task_key(f"layer{index}", weight=1 + 199 * (index == 77), flops=4e6) for index in range(201)
    ]
    fast = [dataclasses.replace(task, device="GPU") for task in layers[:2]]
    with report(
        [tried(task, 0.002) for task in layers] + [tried(task, 1e-6) for task in fast]
    ) as page:
        assert facts(page, ".overview")["Estimated latency"] == "800 ms"
        assert len(listed := rows(page)) == 201
        assert listed[0] == ["layer77", "200", "50%", "2.00 ms", "2.00", "1", "not raced"]
        page.get_by_label("Filter the tasks").fill("LAYER19")
        page.get_by_role("button", name="Task", exact=True).click()
        page.focus(".tasks tbody button[tabindex='0']")
        page.keyboard.press("ArrowDown")
        expect(page.locator(".task h2")).to_have_text("layer190")
        expect(page.locator(":focus")).to_have_text("layer190")
        page.locator("nav button", has_text="GPU").click()
        assert facts(page, ".overview")["Estimated latency"] == "2.00 us"
        assert len(rows(page)) == 2


def test_an_edited_task_is_not_ranked_with_its_earlier_self(report):
    old, new = task_key("k", default={"x": 1}), task_key("k", source="2", default={"x": 1})
    lucky = tried(new, 0.1, x=3)
    retraction = dataclasses.replace(tried(new, "no", x=3), kind=RETRACTED)
    with report(
        [tried(old, 1.0, x=1)], [lucky, retraction, tried(new, 6.0, x=1), tried(new, 2.0, x=2)]
    ) as page:
        assert [row[:3] for row in rows(page)] == [
            ["kversion 2 of 2", "2.00 s", "3.00x"],
            ["kversion 1 of 2", "1.00 s", "1.00x"],
        ]
        assert "Estimated latency" not in facts(page, ".overview")


def test_a_trial_that_was_judged_anew_under_another_limit_counts_once(report):
    def pack(level):
        return {"cost": 10 - level, "size": level}

    for limit, trials in ("size <= 3", 6), ("size <= 5", 8):
        task = at.Objective(pack, {"level": range(1, 9)}, objective="cost", limits=limit)
        at.tune_sync(task, strategy="grid", trials=trials, records=RECORDS, workers=1)
    assert json.loads(aiotune("report", RECORDS, "--json").stdout)["trials"] == 8
    assert "Left out" not in aiotune("export", RECORDS, "-o", "trials.csv").stderr
    with report() as page:
        assert facts(page, ".overview")["Trials"].startswith("8")
        assert [row[-2] for row in rows(page, ".runs")] == ["2", "6"]


@pytest.mark.parametrize(
    ("costs", "maximize", "best"),
    [
        ([-3.0, 0.0, 2.5, -1.0], True, "2.5"),
        ([3.0, 0.0, -2.5, 1.0], False, "-2.5"),
        ([0.0, 0.0], False, "0"),
        ([1.7e308, -1.7e308, 5e-324], False, "-1.7e+308"),
        ([1.7e308, 5e-324], True, "1.7e+308"),
    ],
)
def test_objectives_of_any_sign_and_size_are_drawn_the_right_way_up(report, costs, maximize, best):
    task = task_key("score", timed=False, maximize=maximize)
    with report([tried(task, cost, x=index) for index, cost in enumerate(costs)]) as page:
        assert facts(page, ".task")["Highest value" if maximize else "Lowest value"] == best
        heights = []
        for _ in costs:
            page.press("canvas", "ArrowRight")
            heights.append(-ring(page)[1])
        assert sorted(heights) == [height for _, height in sorted(zip(costs, heights, strict=True))]
        assert (min(heights) < max(heights)) == (min(costs) < max(costs))
        page.press("canvas", "Escape")
        page.press("canvas", "ArrowDown" if maximize else "ArrowUp")
        expect(page.locator(".picked .trial-heading b")).to_have_text(best)
        page.get_by_role("button", name="Near the best").click()


def test_an_empty_folder_says_so(report):
    with report() as page:
        expect(page.locator(".empty")).to_contain_text("No trials")


def test_a_task_that_never_worked_shows_its_causes_a_few_at_a_time(report):
    task = task_key("broken")
    with report([tried(task, f"no header {letter}.h", x=letter) for letter in "abcdefghh"]) as page:
        expect(page.locator(".task .notice")).to_have_text("No candidate has worked.")
        expect(page.locator(".failures summary").first).to_have_text("2build errorno header h.h")
        page.get_by_role("button", name="Show more (2 other causes)").click()
        expect(page.locator(".failures summary")).to_have_count(8)
        page.press("canvas", "Home")
        expect(page.locator(".picked .message")).to_have_text("no header a.h")
