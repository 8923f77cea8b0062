"""scripts/gpu.py, which has to work on machines that lack most of what the tests use."""

import runpy
import shutil
import subprocess
import sys

import pytest

from tests import kinds
from tests.helpers import ROOT, write

MARK = "pytest.mark." + "gpu"  # Written whole, it would make this one of the GPU's test files.


@pytest.fixture
def project(tmp_path):
    """A copy of the script and of pytest's settings, among test files of our own."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "tests").mkdir()
    return tmp_path


def test_the_summary_says_what_passed_failed_and_was_skipped(project, monkeypatch):
    kinds.require_pocl()
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    mixed = f"""
        import pytest
        pytestmark = {MARK}
        async def test_passes(tmp_path): pass
        async def test_fails(): assert 1 == 2
        def test_skips(): pytest.skip("needs two GPUs")
        def test_imports(): import not_on_this_machine
    """
    write(project / "tests/test_mixed.py", mixed)
    write(project / "tests/test_whole.py", f"import pytest, nor_this\npytestmark = {MARK}\n")
    write(project / "tests/test_unmarked.py", "raise SystemExit\n")
    command = [sys.executable, project / "scripts/dev.py", "gpu", "--only", "tests/"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    for line in (
        "FAILED: tests/test_mixed.py",
        "1 passed, 1 failed, 2 skipped",
        "test_fails: assert 1 == 2",
        "1 skipped: needs two GPUs",
        "1 skipped: needs not_on_this_machine",
        "skipped: tests/test_whole.py",
        "1 skipped: needs nor_this",
        "1 FAILED, 1 skipped, in",
    ):
        assert line in done.stdout, done.stdout
    assert not (project / ".venv").exists()


def test_nothing_runs_past_the_deadline(tmp_path):
    session = runpy.run_path(str(ROOT / "scripts/gpu.py"))["Session"](tmp_path, seconds=1.5)
    sleep = ["-c", "import time; time.sleep(50)"]
    first, second = (session.run(name, sleep, limit=60) for name in ("first", "second"))
    assert (first.status, second.status) == ("TIMED OUT", "TIMED OUT")
    assert "No time was left" in second.lines[0]
