"""Trouble with the system gives one line, leaves nothing behind, and is blamed on no candidate."""

import functools
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import write

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="these use Linux's mounts and shell"
)

TUNE = "aiotune tune t.py --strategy grid --no-confirm --records r"
OBJECTIVE = "at.Objective(lambda k: print(k) or k, {'k': [1, 2]})"
KERNEL = "at.CKernel('int f(void) { return K; }', 'f', {'K': [1, 2]})"
SCRIPT = "at.Command(['./p.sh', '{k}'], space={'k': [1, 2]}, files=['p.sh'], metric='cost (.)')"


def shell(script, *prefix, task=OBJECTIVE, program="true"):
    write("t.py", f"import aiotune as at\ntasks = {task}")
    write("p.sh", f"#!/bin/sh -e\n{program}\necho cost $1\n").chmod(0o755)
    script = f'aiotune() {{ {shlex.quote(sys.executable)} -m aiotune "$@"; }}; {script}'
    words = [*prefix, "sh", "-c", script]
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


@functools.cache
def can_mount():
    return shell("mount -t tmpfs none $TMPDIR", "unshare", "-Urm").returncode == 0


def mounted(options, script, **keywords):
    """Run with a tmpfs as the temporary folder, which no other process sees."""
    if shell("command -v unshare").returncode or not can_mount():
        pytest.skip("there are no user namespaces")
    return shell(
        f"mount -t tmpfs -o {options} none $TMPDIR; {script}", "unshare", "-Urm", **keywords
    )


def recorded():
    return "".join(file.read_text() for file in Path("r").glob("*.jsonl"))


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_lost_standard_error_does_not_cost_the_run(redirection):
    done = shell(f"{TUNE} --json {redirection}")
    assert done.returncode == 0 and json.loads(done.stdout)[0]["config"] == {"k": 1}


@pytest.mark.parametrize("words", ["--help", "completion bash", "tasks t.py --json"])
def test_a_full_standard_output_is_one_line(words):
    done = shell(f"aiotune {words} >/dev/full")
    message = "aiotune: Cannot write to standard output: No space left on device.\n"
    assert (done.returncode, done.stderr) == (1, message)


@pytest.mark.parametrize("limit", [12, 22, 30])
def test_too_few_descriptors_are_one_line(limit, temporary_folder):
    done = shell(f"ulimit -n {limit}; {TUNE} --workers 4")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "ulimit -n" in line
    assert not [*temporary_folder.glob("*/run-*")]


@pytest.mark.parametrize("task", [KERNEL, SCRIPT])
def test_a_noexec_temporary_folder_blames_no_candidate(task):
    done = mounted("noexec", TUNE, task=task)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "noexec" in line and "TMPDIR" in line and not recorded()


def test_doctor_reports_a_noexec_temporary_folder():
    done = mounted("noexec", "aiotune doctor --json")
    (failed,) = (row for row in json.loads(done.stdout) if row["required"] and not row["ok"])
    assert done.returncode == 1 and "noexec" in failed["detail"]


def test_a_missing_temporary_folder_is_replaced_for_candidates_too():
    done = shell(f"export TMPDIR=$PWD/missing TMP=$TMPDIR; {TUNE}", task=SCRIPT, program="mktemp")
    assert done.returncode == 0 and done.stderr.count("missing, named by TMPDIR") == 1
    assert "run_error" not in recorded()


@pytest.mark.parametrize(("size", "blamed"), [("1m", False), ("24m", True)])
def test_a_full_disk_is_blamed_only_on_a_candidate_that_fills_it_alone(size, blamed):
    program = "[ $1 = 1 ] || head -c 30000000 /dev/zero >out"
    done = mounted(f"size={size}", f"{TUNE} --workers 1", task=SCRIPT, program=program)
    assert done.returncode == 0
    assert ("No space" in recorded(), "is full" in done.stderr) == (blamed, not blamed)


def test_a_full_disk_under_the_records_or_an_output_is_left_as_it_was():
    script = f"""{TUNE} >&2 && aiotune export r -o t.csv >&2
        mkdir full; mount -t tmpfs -o size=4k none full; cat /dev/zero >full/x
        aiotune report r -o full/a/r.html; aiotune import t.csv --records full/b
        {TUNE.removesuffix("r")}full >&2; ls -A full"""
    done = mounted("size=50m", script)
    assert done.stdout == "x\n" and done.stderr.count("Cannot write") == 3


def test_a_service_that_cannot_open_its_engine_says_so_in_one_line():
    pytest.importorskip("uvicorn")
    done = shell("export AIOTUNE_LOCK_DIR=t.py/locks; aiotune serve t.py --port 0")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "AIOTUNE_LOCK_DIR" in line


def test_a_starter_that_does_not_fit_leaves_nothing():
    done = mounted("size=4k", "aiotune init $TMPDIR/a/b --kind c; ls -A $TMPDIR")
    assert done.stdout == "" and done.stderr.endswith("No space left on device.\n")
