"""The web app over HTTP: runs, refusals, limits, restarts, and `aiotune serve`."""

import asyncio
import contextlib
import enum
import fractions
import gzip
import json
import os
import re
import runpy
import signal
import socket
import time
from pathlib import Path
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.web import sse
from tests.helpers import ROOT, STRAY_SECONDS, WINDOWS, aiotune, python, write

pytest.importorskip("fastapi")

import httpx
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families
from pydantic import Field

from aiotune.web import auth, create_app, schemas
from aiotune.web.run_store import RunStore
from tests.records.sample_records import task_key, tried
from tests.web.servers import client_of, read_events, serve_command, serving

GRID = {"strategy": "grid"}


def bowl():
    def cost(x, y):
        if x == 9:
            raise ValueError("no nines \udc80")
        return (x - 3) ** 2 + y / 100

    return at.Objective(cost, {"x": range(10), "y": range(4)}, name="bowl")


def stuck():
    return at.Objective(lambda x: time.sleep(STRAY_SECONDS), {"x": range(9)}, name="stuck")


def shifted(by: Annotated[int, Field(ge=0, le=9)], sign: Literal["+", "-"] = "+"):
    if by == 7:
        raise ValueError("seven is unlucky")
    options = {"name": "shifted", "workload": {"by": by}, "maximize": sign == "-"}
    return at.Objective(lambda x: abs(x - by), {"x": range(10)}, **options)


def mounted(engine, *tasks, **options):
    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with engine:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/a/b", create_app(engine, tasks, **options))
    return app


async def start(client, *tasks, **options):
    response = await client.post("runs", json={"tasks": tasks, **GRID, **options})
    assert response.status_code == 201, response.text
    assert (await client.get(response.url.join(response.headers["location"]))).is_success
    return response.json()["id"]


async def get(client, path, **query):
    response = await client.get(path, params=query)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.both_loops
async def test_a_run_from_start_to_best_under_a_prefix_and_again_after_a_restart():
    async def look(client, run):
        events, state = await read_events(client, run), await get(client, f"runs/{run}")
        trials = await get(client, f"runs/{run}/trials")
        assert await get(client, "runs") == [state]
        assert (await read_events(client, run, headers={"Last-Event-ID": "39"})) == events[39:]
        assert (await client.get(f"runs/{run}/events?after=42")).status_code == 204
        page = await get(client, f"runs/{run}/trials", task="bowl", after=3, limit=2)
        assert page == {"total": 40, "trials": trials["trials"][3:5]}
        return events, state, trials["trials"], await get(client, f"runs/{run}/importance")

    async with serving(mounted(at.Engine("r"), bowl(), shifted), "/a/b") as client:
        assert [schemas.TaskInfo(**task).kind for task in await get(client, "tasks")] == [
            "Objective",
            "factory",
        ]
        run = await start(client, "bowl", trials=100)
        events, state, trials, importance = before = await look(client, run)
        text = (await client.get("metrics")).text
        assert (await client.post(f"runs/{run}/resume")).status_code == 409
    assert [event["number"] for event in events] == list(range(1, 43))
    assert [event["trial"] for event in events[1:-1]] == trials
    assert schemas.RunState(**state).model_dump() == state
    assert (state["state"], state["reason"], state["events"]) == ("finished", "exhausted", 42)
    assert state["options"] == {"trials": 100, "strategy": "grid", "confirm": True}
    (task,) = state["tasks"]
    assert (task["config"], task["trials"], task["failures"]) == ({"x": 3, "y": 0}, 40, 4)
    assert importance["bowl"]["x"] > 0.9
    samples = [sample for kind in text_string_to_metric_families(text) for sample in kind.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["aiotune_trials_total", "run_error"] == 4
    assert values["aiotune_runs_ended_total", "finished"] == 1
    assert values["aiotune_best_cost", task["device"], "bowl", "{}"] == 0

    async with serving(mounted(at.Engine("r"), bowl(), shifted), "/a/b") as client:
        assert await look(client, run) == before
        for by in (2, 5):
            await read_events(
                client, await start(client, {"name": "shifted", "parameters": {"by": by}})
            )
        assert len(await get(client, "best")) == 3
        (winner,) = await get(client, "best", task="shifted", workload='{"by": 5}')
        assert winner["config"] == {"x": 5}
        newest, middle = await get(client, "runs", limit=2)
        assert [state["id"] for state in await get(client, "runs", before=middle["id"])] == [run]
        assert newest["tasks"][0]["workload"] == {"by": 5}
        described = await get(client, "openapi.json")
    assert {"/runs", "/runs/{run_id}/events", "/best", "/health"} <= described["paths"].keys()
    assert {"Offer", "TaskStanding", "Trial"} <= described["components"]["schemas"].keys()
    assert described["servers"] == [{"url": "/a/b"}]


async def test_bad_requests_are_refused_with_their_cause_and_start_nothing():
    def named(**parameters):
        return {"tasks": [{"name": "shifted", "parameters": parameters}]}

    app = create_app(at.Engine("r"), [bowl(), shifted], max_trials=50, max_seconds=10)
    async with serving(app) as client:
        for body, cause in [
            ({"tasks": ["bwol"]}, "Did you mean 'bowl'"),
            ({"tasks": ["../tasks.py", "\udc80"]}, "There is no task|valid string"),
            ({"tasks": ["bowl", "bowl"]}, "named twice"),
            ({"tasks": []}, "at least 1"),
            ({"tasks": [{"name": "bowl", "parameters": {"n": 1}}]}, "takes no parameters"),
            *(({word: "x"}, "no such field") for word in ("source", "records", "warm_start")),
            ({"trials": 51}, "50 at most"),
            ({"trials": 10**400}, "50 at most"),
            ({"seconds": 10.5}, "10 at most"),
            ({"seconds": 10**400}, "seconds"),
            ({"trials": "5"}, "trials: .*integer"),
            ({"trials": True}, "trials: .*integer"),
            ({"strategy": "os.system"}, "There is no strategy"),
            ([], "The body"),
            (named(), "by: Field required"),
            (named(by=10), "less than or equal to 9"),
            (named(by="1"), "by: .*integer"),
            (named(by=1, sign="; ls"), "sign: "),
            (named(by=1, path="/"), "path: there is no such field"),
            (named(by=7), "seven is unlucky"),
            ('{"seconds": NaN}', "NaN is not a number"),
            ('{"seconds": 1e999}', "inf"),
            ("{", "not usable JSON"),
            ("[" * 30000 + "]" * 30000, "not usable JSON"),
        ]:
            content = body if isinstance(body, str) else json.dumps(body)
            headers = {"Content-Type": "application/json"}
            response = await client.post("runs", content=content, headers=headers)
            assert response.status_code == 422, body
            assert re.search(cause, response.json()["detail"]), response.text

        async def chunks():
            yield b" " * (auth.MAX_BODY_BYTES + 1)

        for content in (b" " * (auth.MAX_BODY_BYTES + 1), chunks()):
            assert (await client.post("runs", content=content, headers=headers)).status_code == 413
        assert (await client.post("runs", data={"trials": 1})).status_code == 415
        for path in ("runs/nothing", "runs/%2e%2e", f"runs/20200101-000000-{'0' * 10}/events"):
            assert (await client.get(path)).status_code == 404
        assert (await client.get("best?workload={")).status_code == 422
        assert await get(client, "runs") == []


async def test_a_default_budget_keeps_to_the_limit_and_best_sees_records_that_are_copied_in():
    async with serving(create_app(at.Engine("r"), bowl(), max_trials=5)) as client:
        events = await read_events(client, await start(client, "bowl"))
        assert sum(event["type"] == "trial_finished" for event in events) == 5
        assert len(await get(client, "best")) == 1
        line = tried(task_key("other"), 1.0, x=1).to_line()
        Path("r/copied.jsonl.gz").write_bytes(gzip.compress(line.encode()))
        assert {winner["name"] for winner in await get(client, "best")} == {"bowl", "other"}


async def test_foreign_pages_and_hosts_are_refused():
    async with serving(create_app(at.Engine("r"), bowl(), hosts=["tune.test"])) as client:
        ours = str(client.base_url).rstrip("/")
        for headers in [
            {"Origin": "http://other.test"},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Host": "other.test", "Origin": "http://other.test"},
            {"Host": "localhost.other.test"},
            {"Host": "other.test@localhost"},
            {"X-Forwarded-For": "127.0.0.1"},
        ]:
            assert (await client.post("runs", headers=headers)).status_code == 403, headers
        assert (await client.get("runs", headers={"Host": "other.test"})).status_code == 403
        assert await get(client, "runs") == []
        for headers in [
            {"Origin": ours, "Sec-Fetch-Site": "same-origin"},
            {"Host": "[::1]:80"},
            {"Host": "Tune.test", "Origin": "https://tune.test"},
        ]:
            assert (await client.post("runs/x/cancel", headers=headers)).status_code == 404


async def test_every_route_with_data_needs_the_token_and_a_remote_client_needs_one_set():
    async def ask(app, path, method="GET", **headers):
        transport = httpx.ASGITransport(app, client=("192.0.2.1", 1))  # No socket is opened.
        async with client_of("http://localhost", transport=transport) as client:
            return await client.request(method, path, headers=headers)

    engine = at.Engine("r")
    locked, unlocked = mounted(engine, bowl(), token="secret"), create_app(engine, bowl())
    assert "async with engine" in (await ask(locked, "/a/b/health")).json()["detail"]
    async with engine:
        right = {"Authorization": "bearer secret"}
        paths = (await ask(locked, "/a/b/openapi.json", **right)).json()["paths"]
        for path in [*paths.keys() - {"/health"}, "/openapi.json", "/dashboard/runs/x"]:
            method = next(iter(paths.get(path, ["GET"])))
            for wrong in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer é".encode()):
                url = f"/a/b{path}?token=secret"
                assert (await ask(locked, url, method, Authorization=wrong)).status_code == 401
            assert (await ask(unlocked, path, method)).status_code == 403
        assert (await ask(locked, "/a/b/health")).json() == {"status": "ok"}
        assert (await ask(locked, "/a/b/tasks", Host="tune.test", **right)).status_code == 200


@given(st.text(st.sampled_from("l0127.:[]@/ -a"), max_size=6), st.booleans())
def test_only_a_port_can_be_added_to_a_loopback_host(extra, before):
    name = auth.host_name(f"{extra}localhost" if before else f"localhost{extra}")
    is_port = not before and extra[:1] == ":" and extra[1:].isdigit()
    assert (name is not None and auth.is_loopback(name)) == (is_port or not extra)


def test_a_factory_may_take_nothing_that_could_be_a_path_or_code():
    class Kind(enum.Enum):
        A = "a"

    def make(kind):
        def factory(value): ...

        factory.__annotations__ = {} if kind is None else {"value": kind}
        return create_app(at.Engine("r"), factory)

    for kind in (Kind, tuple[int, float], list[Literal["a", "b"]] | None, bool):
        assert "value" in next(make(kind).state.catalog.describe())["parameters"]["properties"]
    for kind in (None, str, Path, bytes, list, list[str], dict[str, int], int | str, at.Space):
        with pytest.raises(at.InputError, match=r"a path or code|not JSON"):
            make(kind)


async def test_the_queue_the_streams_and_the_history_are_bounded(monkeypatch):
    monkeypatch.setattr(sse, "MAX_STREAMS", 1)
    app = create_app(at.Engine("r", max_runs=1, max_queued=1), stuck(), history=2)
    async with serving(app) as client:
        running, queued = [await start(client, "stuck", seed=seed) for seed in (1, 2)]
        full = await client.post("runs")
        assert (full.status_code, "retry-after" in full.headers) == (429, True)
        assert [state["state"] for state in await get(client, "runs")] == ["queued", "running"]
        async with client.stream("GET", f"runs/{running}/events"):
            assert (await client.get(f"runs/{queued}/events")).status_code == 429
        while app.state.streams.open:  # A client that leaves frees its place.
            await asyncio.sleep(0.01)
        await client.post(f"runs/{queued}/cancel")
        assert (await read_events(client, queued))[-1]["reason"] == "cancelled"
        again = (await client.post(f"runs/{queued}/resume")).json()
        assert (again["resumes"], again["state"]) == (queued, "queued")
        assert (await client.post(f"runs/{queued}/resume")).json()["id"] == again["id"]
        await client.post(f"runs/{again['id']}/cancel")
        await read_events(client, again["id"])
        latest = await start(client, "stuck")
        assert [state["id"] for state in await get(client, "runs")] == [
            latest,
            again["id"],
            running,
        ]


async def test_readers_that_leave_and_come_back_miss_nothing_and_a_sibling_can_follow_and_cancel():
    def endless():
        return at.Objective(lambda x: time.sleep(0.002) or x, {"x": range(10**6)}, name="endless")

    async def reconnecting(client, run):
        events = []
        while not events or events[-1]["type"] != "run_finished":
            after = {"Last-Event-ID": str(len(events))}
            events += await read_events(client, run, headers=after, until=leave)
            progress.set()
        return events

    def leave(event):
        return event["number"] % 25 == 0

    progress, apps = asyncio.Event(), [create_app(at.Engine("r"), endless()) for _ in range(2)]
    async with serving(apps[0]) as owner, serving(apps[1]) as sibling:
        run = await start(owner, "endless", trials=10**5)
        readers = asyncio.gather(*(reconnecting(client, run) for client in (owner, owner, sibling)))
        await progress.wait()
        assert (await get(sibling, f"runs/{run}"))["state"] == "running"
        await sibling.post(f"runs/{run}/cancel")
        first, *others = await readers
    assert [event["number"] for event in first] == list(range(1, len(first) + 1))
    assert first[-1]["reason"] == "cancelled" and others == [first, first]


async def test_a_run_with_no_budget_of_seconds_still_ends_at_the_limit():
    async with serving(create_app(at.Engine("r"), stuck(), max_seconds=0.3)) as client:
        last = (await read_events(client, await start(client, "stuck", trials=5)))[-1]
    assert last["reason"] == "failed" and re.search("time budget|still being read", last["error"])


async def test_a_run_that_cannot_be_saved_is_still_served(monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(RunStore, "append", full)
    async with serving(create_app(at.Engine("r"), bowl())) as client:
        run = await start(client, "bowl", trials=3)
        assert await read_events(client, run) == await read_events(client, run)
        assert (await get(client, "runs"))[0]["state"] == "finished"
    assert caplog.text.count("No space left") == 1


TASKS = """
    import os, time
    import aiotune as at

    def cost(x):
        while x >= 5 and not os.path.exists("go"):
            time.sleep(0.02)
        return -x

    def sized(size: int):
        return at.Objective(cost, {"x": range(size)})

    tasks = [sized]
"""


@pytest.mark.parametrize("how", ["SIGKILL", *([] if WINDOWS else ["SIGTERM", "SIGINT"])])
async def test_a_run_that_was_stopped_or_killed_is_listed_and_resumed(how):
    write("tasks.py", TASKS)
    with serve_command("tasks.py", "--workers", 1) as (server, url):
        async with client_of(url) as client:
            run = await start(client, {"name": "sized", "parameters": {"size": 9}}, trials=8)
            before = await read_events(client, run, until=lambda event: event.get("best") == -4)
            if how == "SIGKILL":
                server.kill()
            else:  # An open stream must not hold up the exit, and is told the end.
                async with client.stream("GET", f"runs/{run}/events") as stream:
                    server.send_signal(getattr(signal, how))
                    assert b"run_finished" in await stream.aread()
        assert server.communicate(timeout=30)[1].count("\n") == 1
    if how == "SIGKILL":
        with open(f"tuning/runs/{run}/events", "ab") as file:
            file.write(b'{"type":"trial_fini')
    write("go", "")
    engine = at.Engine("tuning")
    async with serving(create_app(engine, load_tasks_apart("tasks.py"))) as client:
        (state,) = await get(client, "runs")
        assert (state["state"], state["resumable"]) == ("interrupted", True)
        assert (state["tasks"][0]["trials"], state["tasks"][0]["cost"]) == (5, -4)
        *events, last = await read_events(client, run)
        assert (events, last["type"], last["number"]) == (before, "run_finished", 7)
        again = (await client.post(f"runs/{run}/resume")).json()["id"]
        events = await read_events(client, again)
        assert (events[0]["resumed"], len(events)) == ({"cost": 5}, 5)
        assert (await get(client, f"runs/{again}/trials"))["total"] == 8


def load_tasks_apart(file):
    namespace = {"__name__": "__aiotune_tasks__"}
    exec(Path(file).read_text(), namespace)  # noqa: S102
    return namespace["tasks"]


def test_serve_names_what_stops_it_from_starting():
    write("tasks.py", TASKS)
    environment = {name: value for name, value in os.environ.items() if name != "AIOTUNE_TOKEN"}
    done = aiotune("serve", "missing.py", "--host", "0.0.0.0", env=environment)
    assert done.returncode == 2 and "needs a token" in done.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = aiotune("serve", "tasks.py", "--port", taken.getsockname()[1])
    assert done.returncode == 2 and "Try another --port" in done.stderr
    script = (
        "import sys, aiotune.cli; sys.modules['fastapi'] = None; aiotune.cli.main(sys.argv[1:])"
    )
    assert "aiotune[web]" in python("-c", script, "serve", "tasks.py").stderr


async def test_the_example_service_gives_the_same_answer_once_it_is_tuned(monkeypatch):
    start_run = at.Engine.start
    short = {"trials": 4, "strategy": "random", "seed": 0}
    monkeypatch.setattr(at.Engine, "start", lambda self, task, **_: start_run(self, task, **short))
    example = runpy.run_path(str(ROOT / "examples/service.py"))
    async with serving(example["app"]) as client:
        answer = first = await get(client, "similar", item=7)
        assert first["config"] == example["task"].default
        while not (runs := await get(client, "tuning/runs")):
            await asyncio.sleep(0.02)
        async with client_of(client.base_url.join("tuning")) as tuning:
            *_, race, _ = await read_events(tuning, runs[0]["id"])
        while answer["config"] != race["winner"]["config"]:
            await asyncio.sleep(0.02)
            answer = await get(client, "similar", item=7)
    scores = example["items"][7] @ example["items"].T
    assert answer["similar"] == first["similar"] and first["similar"][0] == scores.argsort()[-2]


async def test_health_answers_head_and_a_run_is_listed_whatever_numbers_its_options_are():
    engine = at.Engine("r")
    async with serving(create_app(engine, token="secret")) as client:
        assert (await client.head("health")).status_code == 200
        client.headers["Authorization"] = "Bearer secret"
        await engine.start(bowl(), seconds=fractions.Fraction(121, 2), trials=1, **GRID).result()
        (run,) = await get(client, "runs")
        assert run["options"] == {"seconds": 60.5, "trials": 1, "confirm": True, **GRID}
