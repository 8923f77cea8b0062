"""Files that outlive a run, so that the command in an error message works."""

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

_KEPT = 20


def new_folder(plan: Plan) -> Path:
    """A folder for this task's failure. Only the latest few tasks keep theirs."""
    parent = machine.user_folder() / "failures"
    version = hashlib.sha256(canonical(dict(plan.fingerprint)).encode()).hexdigest()[:6]
    folder = parent / f"{re.sub(r'[^A-Za-z0-9_]+', '_', plan.name)[:40]}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    for old in sorted(parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-_KEPT]:
        shutil.rmtree(old, ignore_errors=True)
    return folder


def save_case(plan: Plan, config: Config, folder: Path) -> str:
    """Returns the command that runs the saved candidate."""
    file = folder / "case.pickle"
    file.write_bytes(
        pickle.dumps(reproduce.Case(plan.harness, plan.builder, plan.baseline, config))
    )
    return machine.shell_line([sys.executable, "-m", reproduce.__name__, str(file)])
