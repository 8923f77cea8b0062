"""The dashboard in a real browser, served from under a prefix, with a token."""

import os
import re
import subprocess
import sys
from urllib.parse import quote

import pytest

from tests.helpers import ROOT
from tests.records.sample_records import HOSTILE
from tests.ui.browsing import browser_fixture, facts, overflows, rows, visit

expect = pytest.importorskip("playwright.sync_api").expect
host = pytest.importorskip("tests.web.dashboard_host")

browser = browser_fixture()


class Service:
    def __init__(self, folder):
        self.folder, self.port = folder, 0

    def start(self):
        self.process = subprocess.Popen(
            [sys.executable, "-m", host.__name__, str(self.port)],
            cwd=self.folder,
            env=os.environ | {"TMPDIR": str(self.folder), "PYTHONPATH": str(ROOT)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.port = int(self.process.stdout.readline())
        self.url = f"http://127.0.0.1:{self.port}{quote(host.PREFIX)}"

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture(scope="module")
def service(browser, tmp_path_factory):
    service = Service(tmp_path_factory.mktemp("service"))
    service.start()
    yield service
    service.kill()


@pytest.fixture
def page(browser, service):
    with visit(browser, f"{service.url}/#token={quote(host.TOKEN)}", within=service.url) as page:
        yield page


def start(page, task, **fields):
    page.get_by_role("button", name="New run").click()
    page.wait_for_selector("dialog[open]")
    for box in page.locator("dialog .choice input").all():
        box.set_checked(box.get_attribute("value") == task)
    for name, value in fields.items():
        field = page.locator(f"dialog [name={name}]")
        is_list = field.evaluate("field => field.tagName") == "SELECT"
        if not is_list:  # In Firefox, `fill` appends to a number.
            field.press("ControlOrMeta+a")
            field.press("Delete")
        field.select_option(label=value) if is_list else field.fill(value)
    page.get_by_role("button", name="Start", exact=True).click()


def expect_state(page, state):
    expect(page.locator(".run .badge")).to_have_text(state)


def expect_more_trials_than(page, count):
    drawn = "count => parseInt(document.querySelector('canvas')?.ariaLabel) > count"
    while not page.evaluate(drawn, count):
        page.wait_for_timeout(100)
        assert page.evaluate("performance.now()") < 120_000


def test_the_page_holds_no_data_until_it_is_given_the_token(browser, service):
    with visit(browser, service.url) as page:
        policy = page.request.get(f"{service.url}/").headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors" in policy
        assert "unsafe" not in policy
        assert page.request.get(f"{service.url}/dashboard/runs?limit=1").status == 401
        for wrong in ("guess", "ключ"):
            page.get_by_label("Token").fill(wrong)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_have_text("That is not the token.")
        page.get_by_label("Token").fill(host.TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("live")
        page.goto(f"{service.url}/#run=gone")
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("There is no run 'gone'")


def test_a_run_is_started_and_shown_with_users_text_as_text(page):
    start(page, HOSTILE, trials="24")
    expect_state(page, "finished")
    assert "token" not in page.url
    expect(page.locator(".run h1")).to_have_text(HOSTILE)
    assert facts(page, ".task") == {"Highest value": "0", "Trials": "24"}
    expect(page.locator(".importance li").first).to_contain_text(re.compile(r"^x\d+%"))
    page.click(".failures summary")
    expect(page.locator(".failures summary b")).to_have_text(["1", "1"])
    expect(page.locator(".failures .message").first).to_contain_text(HOSTILE)
    page.set_viewport_size({"width": 360, "height": 700})
    assert not overflows(page)


def test_several_tasks_have_a_row_each_and_a_confirmed_winner(page):
    start(page, "layers")
    expect(page.locator(".run h1")).to_have_text("layers")
    expect_state(page, "finished")
    assert [row[:2] for row in rows(page)] == [["heavy", "50"], ["light", "1"]]
    assert "Estimated latency" in facts(page, ".overview")
    page.click(".tasks tbody tr >> nth=0")
    expect(page.locator(".task .heading")).to_have_text("heavyconfirmed")
    expect(page.locator(".task .facts")).to_contain_text("95% interval")
    expect(page.locator(".winner .settings")).to_have_text("ms=1")


def test_a_run_with_parameters_is_followed_through_a_cancel_a_kill_and_a_restart(page, service):
    start(page, "endless", size="13")
    expect(page.locator("dialog .notice")).to_contain_text(f"unlucky {HOSTILE}")
    page.keyboard.press("Escape")
    start(page, "endless", size=str(2**60 + 1), mode="far", flip="true", seconds="45")
    expect(page.locator(".about")).to_contain_text(f"size={2**60 + 1}, mode='far', flip=True")
    page.press("canvas", "Home")
    expect_more_trials_than(page, int(facts(page, ".task")["Trials"]))
    expect(page.locator("canvas")).to_be_focused()
    expect(page.locator(".picked")).to_contain_text("Trial 1")

    page.get_by_role("button", name="Cancel", exact=True).click()
    expect_state(page, "cancelled")
    before = int(facts(page, ".task")["Trials"])
    page.get_by_role("button", name="Resume").click()
    expect_state(page, "running")
    expect_more_trials_than(page, before)

    service.kill()
    expect(page.get_by_role("status")).to_have_text("reconnecting…")
    expect(page.locator("canvas")).to_be_visible()
    service.start()
    expect_state(page, "interrupted")
    expect(page.get_by_role("status")).to_have_text("live")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.go_back()
    expect_state(page, "cancelled")


def test_a_front_is_plotted_and_served(page, service):
    start(page, "packer", trials="6")
    expect_state(page, "finished")
    expect(page.locator(".front circle")).to_have_count(3)
    expect(page.locator(".front path.other")).to_have_count(1)
    assert rows(page, ".front")[2][:3] == ["level=3, waste=0", "3", "3"]
    headers = {"authorization": f"Bearer {host.TOKEN}"}
    run = re.search(r"run=([\w-]+)", page.url)[1]
    (task,) = page.request.get(f"{service.url}/runs/{run}", headers=headers).json()["tasks"]
    assert [point["metrics"]["ratio"] for point in task["front"]] == [1, 2, 3]
