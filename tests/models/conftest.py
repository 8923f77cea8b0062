"""Fixtures for the tests of models."""

import contextlib
import json
import pickle

import pytest

from aiotune.models.tuning import compiler_client


class _ThisProcess:
    """Stands in for a pool and its one worker, which would take seconds to import the compiler."""

    def __init__(self, *settings):
        self._objects = {}

    @contextlib.asynccontextmanager
    async def lease(self):
        yield self

    async def call(self, payload, method, *arguments):
        if payload.pickled not in self._objects:
            self._objects[payload.pickled] = pickle.loads(payload.pickled)
        called = getattr(self._objects[payload.pickled], method)
        return json.loads(json.dumps(called(*pickle.loads(pickle.dumps(arguments)))))

    async def aclose(self):
        self._objects.clear()


@pytest.fixture
def no_worker(monkeypatch):
    """Makes `extract_tasks` and `compile_model` do their work in this process."""
    monkeypatch.setattr(compiler_client, "Pool", _ThisProcess)
