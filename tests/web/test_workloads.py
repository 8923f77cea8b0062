"""A task with several workloads, over HTTP and in the dashboard."""

import json
import time
from urllib.parse import quote

import httpx
import pytest

import aiotune as at
from tests.helpers import write
from tests.ui.browsing import browser_fixture, facts, visit
from tests.web.servers import serve_command

pytest.importorskip("fastapi")

from aiotune.web.admission import Catalog
from aiotune.web.metrics import Metrics

expect = pytest.importorskip("playwright.sync_api").expect
browser = browser_fixture()

FILE = """
    import sys
    import aiotune as at
    sys.modules["aiotune.records.dispatch_fit"] = None  # The host must leave the fit to a worker.
    def cost(x, y, n):
        return n * (1 + abs((x, x, y)[n - 1] - n))
    space = {"x": range(1, 5), "y": range(1, 5)}
    tasks = [
        at.Objective(cost, space, name="g", workloads=[{"n": 1}, {"n": 2}]),
        at.Objective(cost, space, name="g", workload={"n": 3}),
    ]
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A client of the service, and a run that has ended."""
    folder = tmp_path_factory.mktemp("service")
    write(folder / "t.py", FILE)
    flags = "--records", folder / "r", "--workers", 1, "--nice", 0
    with (
        serve_command(folder / "t.py", *flags) as (_, url),
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
    ):
        run = client.post("runs", json={"strategy": "grid", "trials": 48}).json()
        while run["state"] in ("queued", "running"):
            time.sleep(0.05)
            run = client.get(f"runs/{run['id']}").json()
        yield client, run


def test_routes_tell_workloads_apart(served):
    client, run = served
    workloads = [{"n": n} for n in (1, 2, 3)]
    (offer,) = client.get("tasks").json()
    assert (offer["workload"], offer["workloads"]) == (None, workloads)
    standings = [(task["workload"], task["trials"], task["cost"]) for task in run["tasks"]]
    assert standings == [(workload, 16, workload["n"]) for workload in workloads]

    def get(route, **query):
        return client.get(f"runs/{run['id']}/{route}", params=query)

    for workload, knob in zip(workloads, "xxy", strict=True):
        trials = get("trials", workload=json.dumps(workload)).json()["trials"]
        assert (len(trials), min(trial["cost"] for trial in trials)) == (16, workload["n"])
        assert get("importance", task="g", workload=json.dumps(workload)).json()["g"][knob] > 0.9
    assert min(get("importance").json()["g"].values()) > 0.05
    assert 'give one, as in workload={"n":1}' in get("trials", task="g").json()["detail"]
    assert [get("trials", workload=text).status_code for text in ('{"n":9}', "n")] == [404, 422]
    assert client.get("metrics").text.count("aiotune_best_cost{") == 3


def test_the_dashboard_maps_variants_in_a_worker_and_its_address_holds_the_workload(
    served, browser
):
    client, run = served
    url = str(client.base_url)
    address = f"{url}#run={run['id']}&task=g&workload={quote('n=2')}"
    with visit(browser, address, within=url) as page:
        expect(page.locator(".task .about")).to_contain_text("n=2")
        expect(page.locator(".run")).to_contain_text("48 of 48 trials")
        expect(page.locator(".map .tile")).to_have_count(3)
        assert facts(page, ".variants")["Loss on tuned workloads"] == "0.0%"
        page.get_by_title("n=3 · variant").click()
        expect(page.locator(".task .about")).to_contain_text("n=3")
        assert page.url.endswith(f"&workload={quote('n=3')}")


def test_a_run_of_some_workloads_is_not_one_that_a_client_could_ask_for():
    def task(*sizes):
        workloads = [{"n": n} for n in sizes]
        return at.Objective(lambda x, n: x, {"x": [1]}, name="g", workloads=workloads)

    catalog = Catalog([task(1, 2)])
    assert [catalog.holds([task(*n)]) for n in ((2, 1), (1,), (1, 2, 3))] == [True, False, False]
    with pytest.raises(at.InputError, match="n=2"):
        Catalog([task(1, 2), task(2, 3)])


def test_many_workloads_push_no_other_task_out_of_the_metrics():
    names = ["first", *["many"] * 1000]
    tasks = [
        {"name": name, "workload": {"n": n}, "device": "cpu", "cost": 1}
        for n, name in enumerate(names)
    ]
    text = Metrics().render([{"state": "running", "tasks": tasks}], 0).decode()
    assert (text.count('task="first"'), text.count('task="many"')) == (1, 50)
