"""The cache of builds, driven with folders that stand for builds."""

import asyncio
import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotune.core.trial import MAX_FINALISTS
from aiotune.process.payload import Payload
from aiotune.runners.local import builds
from aiotune.runners.local.builds import ArtifactCache, Built, Finalists, Workspace
from aiotune.tasks.task import Plan

PLANS = [Plan(name, {}, Payload(b"", "", [])) for name in "ab"]
BUILD_BYTES = 2 * 4096  # A folder and a small file.


class Cache:
    def __init__(self, root, plans):
        self.workspace = Workspace(root)
        self.cache = ArtifactCache(self.workspace)
        self.cache.plans.update(plans)
        self.made = []

    async def acquire(self, knob):
        async def make(_):
            self.made.append(knob)
            await asyncio.sleep(0)
            os.makedirs(folder := self.workspace.new_folder(self.cache.folder("")))
            Path(folder, "library").write_text(str(knob))
            return Built(f"{folder}/library", str(knob))

        return await self.cache.acquire(PLANS[0], "", {"k": knob}, make)

    async def on_disk(self):
        await self.workspace.remove_discarded()
        return {int(path.read_text()) for path in Path(self.cache.folder("")).glob("*/library")}


@pytest.fixture
def room_for_four(monkeypatch):
    monkeypatch.setattr(builds, "_MAX_CACHE_BYTES", 4 * BUILD_BYTES)
    monkeypatch.setattr(builds, "_MIN_CACHED", 0)


async def test_of_those_who_ask_at_once_one_builds_even_if_the_first_is_cancelled(tmp_path):
    cache = Cache(tmp_path, PLANS)
    first, *others = [asyncio.create_task(cache.acquire(1)) for _ in range(4)]
    await asyncio.sleep(0)
    first.cancel()
    assert len(set(await asyncio.gather(*others))) == 1
    assert cache.made == [1, 1]


async def test_past_the_limit_the_least_recently_used_go_and_finalists_last(
    tmp_path, room_for_four
):
    cache = Cache(tmp_path, PLANS)
    for knob in (0, 1, 2, 3, 1, 4, 5):
        build = await cache.acquire(knob)
        if knob == 0:
            Finalists(cache.cache).offer(build, 1.0)
        cache.cache.release(build)
    assert (await cache.on_disk(), cache.made) == ({0, 1, 4, 5}, [0, 1, 2, 3, 4, 5])


@pytest.mark.usefixtures("room_for_four")
@pytest.mark.parametrize("plans", [PLANS[:1], PLANS])
def test_a_build_in_use_stays_and_the_rest_are_bounded(tmp_path_factory, plans):
    async def use(steps):
        cache, held = Cache(tmp_path_factory.mktemp("builds"), plans), []
        finalists, room = Finalists(cache.cache), 4 if plans[1:] else MAX_FINALISTS
        for knob, releases in steps:
            held.append((knob, await cache.acquire(knob)))
            finalists.offer(held[-1][1], knob)
            for _ in range(releases):
                with contextlib.suppress(IndexError):
                    cache.cache.release(held.pop(0)[1])
            in_use, on_disk = {knob for knob, _ in held}, await cache.on_disk()
            assert in_use <= on_disk and len(on_disk - in_use) <= room

    @settings(max_examples=15, deadline=None)
    @given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 2)), min_size=30, max_size=40))
    def check(steps):
        asyncio.run(use(steps))

    check()


@pytest.mark.parametrize(("displaces", "compiled"), [(False, [1, 2]), (True, [1, 2, 1])])
async def test_code_is_reused_unless_a_later_build_has_replaced_its_products(
    tmp_path, displaces, compiled
):
    plan = Plan("a", {}, Payload(b"", "", []), run_knobs=frozenset({"level"}))
    cache = Cache(tmp_path, [plan])
    for level, code in enumerate([1, 1, 2, 1]):

        async def make(other, code=code):
            cache.made += [] if other else [code]
            artifact = f"{cache.workspace.new_folder()}/library"
            return Built(artifact, "", copied=bool(other), displaces=displaces and not other)

        cache.cache.release(await cache.cache.acquire(plan, "", {"k": code, "level": level}, make))
    assert cache.made == compiled
