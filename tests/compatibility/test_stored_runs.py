"""A service answers for a release's runs as the release did, and can resume them."""

import shutil
from pathlib import Path

import pytest

from tests.compatibility import jobs, service, support
from tests.compatibility.support import losses, read_json, records_in

pytest.importorskip("fastapi")
pytestmark = pytest.mark.skipif(bool(jobs.lacks(None)), reason=str(jobs.lacks(None)))


@pytest.fixture
def stored(release, workplace):
    shutil.copytree(release / "service", "served")
    return read_json(release / "service.json")


async def test_routes_give_the_same_answers(stored):
    async with service.serving("served") as client:
        answers = {path: await service.answer(client, path) for path in stored["answers"]}
    assert losses(stored["answers"], answers) == []


@pytest.mark.parametrize("state", ["cancelled", "interrupted"])
async def test_a_run_resumes_and_measures_only_the_rest(state, stored, as_if_made_here):
    lines = await as_if_made_here(records_in("served"), jobs.CPU)
    for file in Path("served").glob("*.jsonl"):
        file.unlink()
    support.write_records("served", lines)
    recorded = sum(line["task"]["name"] == "long" for line in lines)
    old = stored["runs"][state]

    async with service.serving("served") as client:
        new = (await client.post(f"/runs/{old}/resume")).raise_for_status().json()["id"]
        ended = await service.wait_for(client, new, service.has_ended)
        events = await service.answer(client, f"/runs/{new}/events")

    budget = stored["answers"][f"/runs/{old}"]["request"]["trials"]
    measured = sum(event["data"]["type"] == "trial_finished" for event in events)
    assert (ended["state"], ended["resumes"]) == ("finished", old)
    assert 0 < measured == budget - recorded < budget
