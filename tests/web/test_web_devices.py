"""The web app, for a run on several models of device."""

import pytest

import aiotune as at

pytest.importorskip("fastapi")

from aiotune.engine.job import Job
from aiotune.runners.protocol import Placement
from aiotune.web import create_app
from tests.web.servers import read_events, serving


@pytest.fixture
def two_devices(monkeypatch):
    """As on a cluster that a second model of device joins late, but with this machine's workers."""
    tune = Job.tune

    async def tune_twice(job):
        reason = await tune(job)
        runner = job._provider.runner
        runner.device = "Other CPU"
        job.options = type(job.options).of({"trials": 6, "strategy": "grid"})
        session = await job._prepare(Placement(runner))
        await session.run(job._deadline)
        return reason

    monkeypatch.setattr(Job, "tune", tune_twice)


async def test_each_model_of_device_has_its_own_row_trials_and_metric(two_devices):
    task = at.Objective(lambda x: abs(x - 5), {"x": range(9)}, name="gap")
    async with serving(create_app(at.Engine("r"), task)) as client:
        run = (await client.post("runs", json={"trials": 3, "strategy": "grid"})).json()["id"]
        await read_events(client, run)
        first, other = (await client.get(f"runs/{run}")).json()["tasks"]
        assert [(entry["trials"], entry["cost"]) for entry in (first, other)] == [(3, 3), (6, 0)]
        assert first["device"] != other["device"] == "Other CPU"
        for query, total in (("", 3), ("?device=Other CPU", 6)):
            assert (await client.get(f"runs/{run}/trials{query}")).json()["total"] == total
        missing = await client.get(f"runs/{run}/importance?device=None")
        assert missing.status_code == 404 and "Other CPU" in missing.text
        shown = (await client.get(f"dashboard/runs/{run}")).json()
        sheet = shown["sheet"]
        assert shown["options"]["trials"] == 6 and sheet["facts"][0][:2] == ["Tasks", "1"]
        assert [entry["device"] for entry in sheet["tasks"]] == [first["device"], "Other CPU"]
        rows = (await client.get(f"dashboard/runs/{run}/tasks/1/trials?after=0")).json()["rows"]
        assert sorted(row[0] for row in rows) == [0, 1, 2, 3, 4, 5]
        assert (await client.get("metrics")).text.count("aiotune_best_cost{") == 2
