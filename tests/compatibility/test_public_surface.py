"""Today's surface offers all that a release's did. It may offer more."""

import pytest

from tests.compatibility import service, surface
from tests.compatibility.support import aiotune_json, losses, read_json

pytest.importorskip("fastapi")


@pytest.fixture
def promised(release):
    return read_json(release / "surface.json")


def test_names_and_members_remain(promised):
    assert losses(promised["python"]["names"], surface.python_surface()["names"]) == []


def test_calls_still_fit(promised):
    today = surface.python_surface()["signatures"]
    broken = {
        name: surface.broken_calls(old, today[name]) if name in today else ["it is gone"]
        for name, old in promised["python"]["signatures"].items()
    }
    assert {name: problems for name, problems in broken.items() if problems} == {}


def test_commands_and_flags_remain(promised):
    old, today = promised["cli"], surface.cli_surface()
    for command in old.keys() & today.keys():
        for name, argument in today[command].items():
            was_required = old[command].get(name, {}).pop("required", False)
            assert was_required or not argument["required"], f"{command} now requires {name}"
    assert losses(old, today) == []


@pytest.mark.usefixtures("workplace")
def test_the_keys_of_task_files_remain(promised):
    assert losses(promised["every-key.toml"], aiotune_json("tasks", "every-key.toml")) == []


@pytest.mark.usefixtures("workplace")
async def test_routes_remain(promised):
    async with service.serving("served") as client:
        today = surface.http_surface(await service.answer(client, "/openapi.json"))
    assert surface.broken_routes(promised["http"], today) == []


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, c=2, *, d=3: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda renamed, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_which_changes_of_a_signature_are_allowed(function, fits):
    old = surface.parameters_of(lambda a, b=1, *, c=2: 0)
    assert (surface.broken_calls(old, surface.parameters_of(function)) == []) is fits
