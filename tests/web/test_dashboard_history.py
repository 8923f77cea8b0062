"""The dashboard in a real browser, over several runs of a task and restarts of its service."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, write
from tests.ui.browsing import browser_fixture, overflows, visit

expect = pytest.importorskip("playwright.sync_api").expect
browser = browser_fixture()

SERVICE = """
    import contextlib, os, socket, sys, threading, time
    import fastapi, uvicorn
    import aiotune as at
    from aiotune.web import create_app

    def cost(x):
        while x >= 5 and not os.path.exists("go"):
            time.sleep(0.02)
        if x in (1, 2, 3):
            cause = "a rare cause, " + "and then some " * 12 if x == 3 else f"no room at {x:#x}"
            raise RuntimeError(f"aborted\\n{cause}")
        print(x, file=open("measured", "a"), flush=True)
        return -x

    def nap(ms):
        time.sleep(ms / 1000)
        return float(ms != 1 or not os.path.exists("broken"))

    gated = at.Objective(cost, {"x": range(30)}, name="gated")
    naps = at.Function(nap, {"ms": [30, 1]}, reference=lambda: 1.0, name="naps & more")
    engine = at.Engine("records", workers=1, nice=0)

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with engine:
            yield

    app = fastapi.FastAPI(lifespan=lifespan)
    app.mount("/tuning", create_app(engine, [gated, naps], token="a+b&c", strategy="grid"))

    @app.get("/")
    async def answer():
        return await engine.best(gated, trials=8, strategy="grid")

    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    print(listener.getsockname()[1], flush=True)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
"""


@pytest.fixture
def service():
    write("service.py", SERVICE)

    class Service:
        port = 0

        def start(self):
            command = [sys.executable, "service.py", str(self.port)]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            self.process = subprocess.Popen(command, env=environment, **pipes)
            self.port = int(self.process.stdout.readline())
            self.url = f"http://127.0.0.1:{self.port}"

        def kill(self):
            self.process.kill()
            self.process.communicate()

    service = Service()
    service.start()
    yield service
    service.kill()


def post(page, service, **body):
    headers = {"Authorization": "Bearer a+b&c"}
    return page.request.post(f"{service.url}/tuning/runs", data=body, headers=headers).json()["id"]


def show(page, service, run, state):
    page.goto(f"{service.url}/tuning/#run={run}")
    expect(page.locator(".run")).to_contain_text(run)
    expect(page.locator(".run .badge")).to_have_text(state)


def test_resume_joins_the_run_that_a_request_began_after_a_restart(browser, service):
    with visit(browser, f"{service.url}/tuning/#token=a+b&c", within=service.url) as page:
        page.request.get(service.url)
        expect(page.locator(".run")).to_contain_text("5 of 8 trials")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator(".run .badge")).to_have_text("cancelled")
        service.kill()
        page.get_by_role("button", name="Resume").click()
        expect(page.get_by_role("alert")).to_have_text("The service cannot be reached.")
        service.start()
        expect(page.get_by_role("alert")).to_be_hidden()
        page.request.get(service.url)
        expect(page.locator("nav .badge")).to_have_text(["running", "cancelled"])
        page.get_by_role("button", name="Resume").click()
        expect(page.locator(".run .badge")).to_have_text("running")
        write("go", "")
        expect(page.locator("nav .badge")).to_have_text(["finished", "cancelled"])
        assert sorted(map(int, Path("measured").read_text().split())) == [0, 4, 5, 6, 7]

        causes = page.locator(".failures summary code")
        expect(causes).to_have_text([re.compile("no room at 0x1"), re.compile("a rare cause")])
        assert causes.last.evaluate("code => code.scrollWidth <= code.clientWidth")
        page.locator("nav li button").last.click()
        expect(page.locator(".task .badge")).to_have_text("replaced")
        expect(page.locator(".outdated")).to_contain_text("x=7 has become the winner")
        show(page, service, post(page, service, tasks=["gated"], trials=2), "finished")
        expect(page.locator(".run")).not_to_contain_text("8 of 2")
        expect(page.locator(".run .budget")).to_contain_text("counts those of earlier runs")
        page.set_viewport_size({"width": 360, "height": 700})
        assert not overflows(page)


def test_an_address_holds_its_run_and_task_and_a_winner_found_wrong_is_marked(browser, service):
    write("go", "")
    with visit(browser, f"{service.url}/tuning/#token=a+b&c", within=service.url) as page:
        show(page, service, run := post(page, service, trials=40), "finished")
        page.locator(".tasks tbody tr", has_text="naps").click()
        expect(page.locator(".task .heading")).to_have_text("naps & moreconfirmed")
        assert page.url.endswith(f"#run={run}&task=naps%20%26%20more")
        address = page.url
    with visit(browser, f"{address}&token=a+b&c", within=service.url) as page:
        expect(page.locator(".task .heading")).to_have_text("naps & moreconfirmed")
        assert page.url == address
        write("broken", "")
        write("service.py", SERVICE.replace("[30, 1]", "[30, 1, 60]"))
        service.kill()
        service.start()
        post(page, service, tasks=["naps & more"])
        expect(page.locator(".task .heading")).to_have_text("naps & morefound wrong")
        expect(page.locator("main")).not_to_contain_text("confirmed")
