"""Fixtures and settings for every test."""

import asyncio
import importlib.util
import os
import sys
import tempfile

import pytest

from aiotune.core.advice import ORIGIN

if importlib.util.find_spec("tvm") is None:  # As on an Intel Mac, for which TVM has no wheel.
    collect_ignore = ["models"]

# ONNX Runtime's telemetry starts a thread on import, for which a forked child waits as it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if importlib.util.find_spec("hypothesis"):  # The tests for a GPU need only pytest.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        derandomize=True,
        max_examples=150,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("quick")


def pytest_ignore_collect(collection_path):
    """`--doctest-modules` would import the tests' programs, which may need what is missing."""
    is_program = collection_path.match("*.py") and not collection_path.match("test_*.py")
    return True if is_program else None


@pytest.hookimpl(optionalhook=True)
def pytest_asyncio_loop_factories(config, item):
    loops = {"asyncio": asyncio.new_event_loop}
    if item.get_closest_marker("both_loops") and sys.platform == "win32":
        loops["selector"] = asyncio.SelectorEventLoop
    elif item.get_closest_marker("both_loops"):
        import uvloop

        loops["uvloop"] = uvloop.new_event_loop
    return loops


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path_factory, monkeypatch):
    """Each test has its own locks, scratch space and working folder."""
    folder = tmp_path_factory.mktemp("tmp")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.delenv("AIOTUNE_LOCK_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    return folder


@pytest.fixture(autouse=True, scope="session")
def object_cache(tmp_path_factory):
    """The tests share compiled kernels with each other, but not with the user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIOTUNE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def locks_of_shared_fixtures(tmp_path_factory):
    """A module's fixture runs before `temporary_folder`, and must not wait for the user's runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIOTUNE_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(autouse=True)
def advice_for_python():
    """A harness sets the wording for its worker, and some tests run one in this process."""
    ORIGIN.set("python")


@pytest.fixture(params=["native", "portable"] if sys.platform == "linux" else ["native"])
def tree(request, monkeypatch):
    """On Linux, run also with the kill tree that macOS has."""
    if request.param == "portable":
        monkeypatch.setenv("AIOTUNE_PORTABLE_TREE", "1")
    return "portable" if sys.platform == "darwin" else request.param
