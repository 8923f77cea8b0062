"""How a result shows itself in a notebook."""

import dataclasses
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.records.record import TaskKey
from aiotune.ui.svg import chart

HOSTILE = "</div><script>alert(1)</script><img src=x onerror=alert(1)>\"'&amp;"


class ParsedHtml(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def timed_result(name, cost, *, device="cpu", weight=1.0, **fields):
    task_key = TaskKey(name, {}, device, {}, flops=2e6, weight=weight, default={"k": 0})
    trials = [at.Trial({"k": 1}, at.Status.OK, cost)]
    return at.TaskResult(
        name=name,
        workload={},
        config={"k": 1},
        cost=cost,
        trials=trials,
        _subject=task_key,
        **fields,
    )


async def test_a_tuned_task_shows_its_winner_knobs_and_failures_with_users_text_as_text():
    def score(x, label):
        if x == 0:
            raise ValueError(f"{HOSTILE}\n\x1b[31m\udc80")
        return -abs(x - 7)

    space = {"x": range(12), "label": [HOSTILE, "b"]}
    task = at.Objective(score, space, name=HOSTILE, workload={HOSTILE: 1}, maximize=True)
    result = await at.tune(task, strategy="grid", workers=1)
    markup = result._repr_html_()
    assert markup == result[HOSTILE]._repr_html_()
    markup.encode()
    page = ParsedHtml(markup)
    assert HOSTILE in page.texts and "svg" in page.tags
    assert not {"script", "img", "style"} & set(page.tags)
    for words in ("Highest value 0", "x=7", "Trials 24 2 failed", "2 run_error", "that mattered x"):
        assert words in page.text


def test_a_raced_winner_shows_its_interval_and_its_speed_up():
    race = {"interval": (0.0019, 0.0021), "speedup_interval": (1.9, 2.1), "tied": [{"k": 5}]}
    text = ParsedHtml(timed_result("blur", 0.002, default_cost=0.004, **race)._repr_html_()).text
    assert "2.00 ms 95% interval 1.90 ms to 2.10 ms" in text
    assert "Speed-up 2.00x 1.90x to 2.10x, over the default's 4.00 ms" in text
    assert "GFLOP/s 1.00" in text and "could not tell it from 1 other config" in text


def test_tasks_are_ranked_by_their_share_of_the_latency_and_never_across_devices():
    tasks = [timed_result("light", 0.003), timed_result("heavy", 0.001, weight=9)]
    tasks += [
        timed_result("elsewhere", 5.0, device="gpu"),
        timed_result("beside", 5.0, device="gpu"),
    ]
    text = ParsedHtml(at.Result(tasks, "trials", 1.0)._repr_html_()).text
    assert text.index("heavy") < text.index("75%") < text.index("light") < text.index("25%")
    assert "cpu Estimated latency 12.0 ms" in text and "gpu Estimated latency 10.0 s" in text


def test_a_task_with_no_winner_shows_why_and_is_left_out_of_the_latency():
    lost = dataclasses.replace(
        timed_result("lost", 1.0), config=None, cost=None, error="lost: <no> luck"
    )
    assert "lost: <no> luck" in ParsedHtml(lost._repr_html_()).text
    text = ParsedHtml(
        at.Result([lost, timed_result("fine", 1.0)], "trials", 1.0)._repr_html_()
    ).text
    assert "lost none worked" in text and "latency over 1.00 s leaving out 1 task" in text


@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_any_costs_can_be_charted(costs):
    for timing in (False, True):
        assert "nan" not in chart(costs, timed=timing, maximize=timing)


@pytest.mark.parametrize(("maximize", "line"), [(False, "89H537V166H"), (True, "89H356V12H")])
def test_the_line_follows_the_best_so_far(maximize, line):
    assert line in chart([2.0, 3.0, 1.0], timed=False, maximize=maximize)


def test_a_chart_of_many_trials_stays_small():
    costs = [1 + index * 7919 % 1000 / 200 for index in range(100_000)]
    assert len(chart(costs, timed=True, maximize=False)) < 80_000
