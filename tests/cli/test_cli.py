import codecs
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aiotune.ui import text
from tests.helpers import WINDOWS, aiotune, python, write

TASKS = """
    import dataclasses, os, time
    import aiotune as at
    print("noise from Python"); os.system("echo noise from a shell")

    @dataclasses.dataclass
    class Nap:
        unit: float
        def __call__(self, x):
            assert x != 3, "three is [bold]bad\\x1b[2J"
            time.sleep(x * self.unit)
            return 1

    space = {"x": [0, 3, 5]}
    tasks = [at.Function(Nap(0.01), space, default={"x": 5}, workload={"n": 1}, flops=1e6)]
"""
ENDLESS = """
    import time, aiotune as at
    tasks = at.Objective(lambda x: time.sleep(0.02) or x, {"x": range(10**6)}, name="endless")
"""


def test_in_a_pipe_progress_is_plain_lines_and_the_summary_names_the_winner():
    done = aiotune("tune", write("tasks.py", TASKS))
    assert done.returncode == 0
    assert "\x1b" not in done.stdout + done.stderr
    assert re.search(r"Nap trial 1: best .* GFLOP/s\) at x=5", done.stderr)
    assert re.match(r"Nap: .*GFLOP/s\), [\d.]+x speed-up over the default\n  x=0\n", done.stdout)
    assert re.search(
        r"95% interval .* to .* \(speed-up [\d.]+x to [\d.]+x\); a clear lead", done.stdout
    )
    assert "1 of 3 run_error: AssertionError: three is [bold]bad\\x1b[2J" in done.stdout
    assert done.stderr.count("noise from Python") == 1
    assert "Measured 0 configs" in aiotune("tune", "tasks.py").stdout
    assert re.fullmatch(r"Nap \(n=1\): .*\n  x=0\n", aiotune("best", "tuning").stdout)


def test_json_is_one_document_and_best_agrees():
    flags = ["--records", "my records", "--strategy", "grid", "--repeat", "2", "--number", "1"]
    (tuned,) = json.loads(aiotune("tune", write("tasks.py", TASKS), *flags, "--json").stdout)
    (best,) = json.loads(aiotune("best", "my records", "--json").stdout)
    assert (tuned["name"], tuned["workload"], tuned["config"]) == ("Nap", {"n": 1}, {"x": 0})
    assert all(tuned[key] == best[key] for key in ("name", "workload", "config", "cost"))
    assert '"samples":2' in next(Path("my records").iterdir()).read_text()


@pytest.mark.skipif(WINDOWS, reason="there is no pty")
def test_on_a_terminal_progress_is_live():
    import pty

    master, slave = pty.openpty()
    command = [sys.executable, "-m", "aiotune", "tune", write("tasks.py", TASKS), "--repeat", "9"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    screen = b""
    with subprocess.Popen(command, stdout=slave, stderr=slave, env=environment) as process:
        os.close(slave)
        with open(master, "rb", buffering=0) as terminal, pytest.raises((OSError, EOFError)):  # noqa: PT012
            while chunk := terminal.read(4096):
                screen += chunk
            raise EOFError
    assert process.returncode == 0
    assert b"\x1b[2J" not in screen
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", screen.decode())
    assert re.search(r"task +trials +failed +current +best", shown)
    assert re.search(r"Nap +3 +1 .* GFLOP/s", shown)
    assert "left" in shown
    assert "speed-up over the default" in shown


@pytest.mark.skipif(WINDOWS, reason="a console event would reach pytest too")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupt_keeps_the_results_and_prints_the_best(number, status):
    command = [sys.executable, "-m", "aiotune", "tune", write("t.py", ENDLESS), "--seconds", "45"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        assert "best" in process.stderr.readline()
        os.killpg(process.pid, number)
        summary, complaints = process.communicate(timeout=30)
    assert process.returncode == status
    assert "Traceback" not in complaints
    (best,) = json.loads(aiotune("best", "--json").stdout)
    assert f"  x={best['config']['x']}\n" in summary
    assert "Interrupted" in summary


def test_help_imports_nothing_that_is_slow_to_load():
    def imported_by(*words):
        report = python("-X", "importtime", *words).stderr
        return {line.rpartition("|")[2].strip() for line in report.splitlines()}

    # From Python 3.14, argparse itself imports dataclasses.
    unavoidable = imported_by("-c", "import argparse; argparse.ArgumentParser().print_help()")
    imported = imported_by("-m", "aiotune", "--help") - unavoidable
    assert "aiotune.cli.tune" in imported
    assert not imported & {"asyncio", "dataclasses", "logging", "numpy", "rich", "subprocess"}


def test_no_working_candidate_is_status_1():
    write("t.py", "import aiotune as at\ntasks = [at.Objective(lambda x: 1 / 0, {'x': [1]})]")
    done = aiotune("tune", "t.py", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)[0]["config"] is None
    assert "ZeroDivisionError" in done.stderr
    assert aiotune("best").returncode == 1


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        (ENDLESS, ["tune", "tsks.py"], "Did you mean 'tasks.py'"),
        (ENDLESS, ["tune", "."], "Cannot read"),
        (ENDLESS, ["tune", "tasks.py", "--trials", "-1"], "trials must be"),
        (ENDLESS, ["tune", "tasks.py", "--strategy", "best"], "no strategy 'best'"),
        (ENDLESS, ["tune", "tasks.py", "--memory-limit", "512"], "with a unit as in '4GB'"),
        (ENDLESS, ["best", "nowhere"], "does not exist"),
        (ENDLESS.replace("tasks =", "job ="), ["tune", "tasks.py"], "tasks = [job]"),
        (ENDLESS.replace("10**6", "0"), ["tune", "tasks.py"], "tasks.py, line 3: Knob 'x' has no"),
        ("tasks = 3", ["tune", "tasks.py"], "must be a task"),
        ("tasks = [", ["tune", "tasks.py"], "SyntaxError"),
        ("import nothing_of_the_kind", ["tune", "tasks.py"], "ModuleNotFoundError"),
        ("raise SystemExit(0)", ["tune", "tasks.py"], "SystemExit"),
    ],
)
def test_bad_input_is_status_2_with_its_cause(source, words, message):
    write("tasks.py", source)
    done = aiotune(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("start", [codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_task_files_as_windows_saves_them(start):
    source = write("t.py", ENDLESS).read_text().replace("\n", "\r\n")
    encoding = "utf-8" if start == codecs.BOM_UTF8 else "utf-16-le"
    Path("my tâsks.py").write_bytes(start + source.encode(encoding))
    assert aiotune("tune", "my tâsks.py", "--trials", "1", "--no-records").returncode == 0
    assert not Path("tuning").exists()


def test_doctor_passes_here_and_gives_the_fix_for_a_missing_compiler():
    healthy = aiotune("doctor", "--json")
    assert healthy.returncode == 0
    assert {"C compiler", "xgboost", "CPU"} <= {
        finding["name"] for finding in json.loads(healthy.stdout)
    }
    sick = aiotune("doctor", env=os.environ | {"PATH": "", "CC": ""})
    assert sick.returncode == 1
    assert re.search(r"MISSING C compiler .*\n +fix: .*install", sick.stdout)


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [(2.5, "2.50 s"), (0.0009996, "1.00 ms"), (0.00012, "120 us"), (3.21e-8, "32.1 ns")],
)
def test_durations(seconds, shown):
    assert text.duration(seconds) == shown


def test_a_metric_that_counts_has_no_exponent():
    values = {"memory": 2_147_483_648.0, "ratio": 3.14159, "error": 2e-9}
    assert text.metrics(values) == "memory 2,147,483,648, ratio 3.142, error 2e-09"
