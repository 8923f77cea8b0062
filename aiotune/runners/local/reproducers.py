"""Saves a failed candidate, so that an error can give a command that runs it again. This blocks."""

import hashlib
import pickle
import re
import shutil
import sys
from pathlib import Path

from aiotune.core import machine
from aiotune.core.jsonvalue import Config, canonical
from aiotune.measure import reproduce
from aiotune.tasks.task import Plan

_REPRODUCERS_KEPT = 20


def reproducer_folder(plan: Plan) -> Path:
    """A folder that outlives the run, so that the command in an error message works."""
    parent = machine.user_folder() / "failures"
    version = hashlib.sha256(canonical(dict(plan.fingerprint)).encode()).hexdigest()[:6]
    folder = parent / f"{re.sub(r'[^A-Za-z0-9_]+', '_', plan.name)[:40]}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    for old in sorted(parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-_REPRODUCERS_KEPT]:
        shutil.rmtree(old, ignore_errors=True)
    return folder


def save_reproducer(plan: Plan, config: Config, folder: Path) -> str:
    """Save a candidate, and return the command that runs it."""
    file = folder / "case.pickle"
    case = reproduce.Reproducer(plan.harness, plan.builder, plan.baseline, config)
    file.write_bytes(pickle.dumps(case))
    return machine.shell_line([sys.executable, "-m", reproduce.__name__, str(file)])
