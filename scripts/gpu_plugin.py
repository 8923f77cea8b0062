"""A pytest plugin for machines that lack the test group's packages. `gpu.py` loads no other."""

import asyncio
import importlib.util
import inspect
import re

import pytest

MISSING = re.compile(r"ModuleNotFoundError: (?:No module named '|import of )(\w+)")
OUR_OWN = "aiotune", "tests"


def pytest_addoption(parser):
    for name in ("asyncio_mode", "asyncio_default_fixture_loop_scope"):
        parser.addini(name, "an option of pytest-asyncio")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    asyncio.run(
        test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    )
    return True


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_a_package_is_missing((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_a_package_is_missing((yield), item.path)


def skip_if_a_package_is_missing(report, path):
    missing = report.failed and MISSING.search(report.longreprtext)
    if missing and missing[1] not in OUR_OWN and importlib.util.find_spec(missing[1]) is None:
        report.outcome, report.longrepr = "skipped", (str(path), 0, f"Skipped: needs {missing[1]}")
    return report
