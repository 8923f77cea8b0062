"""Small tools that tests share. Workers import this too, so it stays light."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
STRAY_SECONDS = 45
"""A process that a test leaves behind by mistake ends by itself after this long."""


class Diary:
    """Lines that workers write and a test reads."""

    def __init__(self, path):
        self.path = str(path)

    def write(self, *words):
        with open(self.path, "a") as file:
            file.write(" ".join(map(str, words)) + "\n")

    def lines(self):
        return Path(self.path).read_text().splitlines() if os.path.exists(self.path) else []


def spin(seconds):
    """Unlike sleeping, this takes as long as it says."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def statuses(result, knob):
    return {trial.config[knob]: trial.status for trial in result.trials}


def trial_at(result, **config):
    (trial,) = (one for one in result.trials if config.items() <= one.config.items())
    return trial


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def write(path, text):
    Path(path).write_text(textwrap.dedent(text))
    return Path(path)


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def aiotune(*words, **options):
    return python("-m", "aiotune", *words, **options)


def run_shown_command(error):
    command = str(error).rpartition("To see it again: ")[2]
    return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=60)
