import shutil

import numpy as np
import pytest

from tests.compatibility import jobs
from tests.compatibility.support import RELEASES, read_json, records_in

collect_ignore = ["make_fixtures.py"]  # It needs every extra.


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder of one release's fixtures. Tests change only copies of what is in it."""
    return request.param


@pytest.fixture
def facts(release):
    return read_json(release / "release.json")


@pytest.fixture
def workplace(release, facts, tmp_path, monkeypatch):
    """The current folder has the tasks' files, and NumPy claims the version that the release had.

    That version is in the digest of every dtype, and so of every `out`. With it held still, no
    digest that covers aiotune's own classes has to be replaced.
    """
    monkeypatch.setattr(np, "__version__", facts["numpy"])
    monkeypatch.chdir(jobs.copy_files(tmp_path / "work"))
    shutil.copytree(release / "models", ".", dirs_exist_ok=True)


@pytest.fixture(scope="session")
def fresh_tasks():
    return {}


@pytest.fixture
def fresh_task(workplace, fresh_tasks):
    """Gives the `task` of a trial that today's code records on this machine for a job."""

    async def fresh_task(name):
        if name not in fresh_tasks:
            await jobs.run(jobs.JOBS[name], f"fresh-{name}", one_trial=True)
            fresh_tasks[name] = records_in(f"fresh-{name}")[0]["task"]
        return fresh_tasks[name]

    return fresh_task


@pytest.fixture
def as_if_made_here(fresh_task):
    """Replaces, in lines of records, the parts that `local` names and no others."""

    async def as_if_made_here(lines, local):
        for part, job in local.items():
            fresh = await fresh_task(job)
            for task in (line["task"] for line in lines):
                if part == "device":
                    task["device"] = fresh["device"]
                elif part in task["fingerprint"]:
                    task["fingerprint"][part] = fresh["fingerprint"][part]
        return lines

    return as_if_made_here
