"""Makes dispatchers with given variants, and builds their files as a user would."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from aiotune.records.dispatch import Dispatch, Loss
from aiotune.records.dispatch_rule import Rule
from aiotune.records.record import TaskKey
from aiotune.tasks.c.harness import add_dll_directories
from aiotune.tasks.c.snapshot import snapshot
from aiotune.tasks.workloads import members
from tests.helpers import WINDOWS

PIC = [] if WINDOWS else ["-fPIC"]


def dispatch_of(task, configs, **rule):
    """Unless `rule` says otherwise, the nth workload gets the nth config."""
    keys = tuple(task.workloads[0])
    exact = tuple(zip(task.workloads, range(len(configs)), strict=False))
    rule = Rule(
        **{"keys": keys, "numbers": (), "configs": configs, "trees": (), "exact": exact} | rule
    )
    tasks = [TaskKey(task.name, workload, "a CPU", {}) for workload in task.workloads]
    dispatch = Dispatch(task.name, rule, Loss(), "a CPU", tasks=tasks)
    dispatch.source = snapshot(members(task))
    return dispatch


def compilers(cplusplus=False):
    return [*filter(shutil.which, ["g++", "clang++"] if cplusplus else ["gcc", "clang"])]


def build(path, compiler, *more):
    """Load the file, built in an empty folder with the flags that it states."""
    text = Path(path).read_text()
    (folder := Path(f"built-by-{compiler}")).mkdir(exist_ok=True)
    (folder / Path(path).name).write_text(text)
    words = shlex.split(re.search("its source: +(.*)", text)[1])[1:]
    flags = [word for word in words if word != "-c" and (word != "-fopenmp" or compiler == "gcc")]
    library = f"{Path(path).stem}.so"
    options = ["-Wall", "-Wextra", "-Werror", "-shared", *PIC, *more, "-lm", "-o", library]
    done = subprocess.run([compiler, *flags, *options], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    add_dll_directories(os.path.dirname(shutil.which(compiler)))
    return ctypes.CDLL(str((folder / library).absolute()))
