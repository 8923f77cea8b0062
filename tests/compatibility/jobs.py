"""The tuning jobs whose records are kept, and what in those records is the machine's own."""

import contextlib
import functools
import importlib.metadata
import inspect
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import aiotune as at
from tests.compatibility import tasks
from tests.compatibility.support import HERE, aiotune_json, fields_of

# From a part of a record to the job whose fresh trial shows what that part is on this machine.
CPU = {"device": "c", "threads": "c"}
C = CPU | {"toolchain": "c"}
PYTHON = CPU | {"toolchain": "builtins"}
OPENCL = {"device": "opencl", "threads": "opencl", "driver": "opencl"}
CUDA = {"threads": "cuda", "driver": "cuda"}

GRID = {"strategy": "grid"}
# Early stopping starts again in another space, so these also measure if a space's digest changes.
STOPS_EARLY = {"strategy": "random", "seed": 1, "early_stopping": 2, "sharing": "round-robin"}
FEW = {"strategy": "random", "seed": 1, "sharing": "round-robin"}
COLD = at.Timing(number=2, repeat=2, min_repeat_ms=0.1, cooldown_ms=1, flush_cache=True)

RESULT = "name workload config cost interval tie tied default_cost speedup speedup_interval drift"
RESULT += " metrics maximize check"
TRIAL = "config status cost error samples checked metrics seconds"


@dataclass(frozen=True)
class Job:
    tasks: Callable | str
    """What makes them, or a task file."""
    local: Mapping[str, str]
    options: Mapping = field(default_factory=dict)
    needs: str | None = None
    bytecode: bool = False
    """Whether its digests cover Python functions, and so hold for one version of Python."""
    cores: int | None = None


JOBS = {
    "c": Job(tasks.c_kernels, C, STOPS_EARLY),
    "c-failures": Job(tasks.c_failures, C, GRID | {"timing": COLD}),
    "c-fixed-compiler": Job(tasks.c_with_a_fixed_compiler, {"device": "c"}, GRID, cores=1),
    "c-functions": Job(tasks.c_with_functions, C, STOPS_EARLY, bytecode=True),
    "builtins": Job(tasks.builtin_callables, PYTHON, STOPS_EARLY),
    "functions": Job(tasks.python_functions, PYTHON, STOPS_EARLY, bytecode=True),
    "command": Job(tasks.built_command, CPU | {"toolchain": "command"}, GRID),
    "scripts": Job(tasks.scripts, CPU, STOPS_EARLY),
    "retraction": Job(tasks.flaky_script, CPU, GRID | {"timing": at.Timing(repeat=3)}),
    "timeout": Job(tasks.slow_script, CPU, GRID | {"run_timeout": 1}),
    "replay": Job(tasks.replay, {}, STOPS_EARLY),
    "opencl": Job(tasks.opencl_kernels, OPENCL, GRID, "opencl"),
    "cuda": Job(tasks.cuda_kernels, CUDA, GRID, "cuda"),
    "toml-c": Job("kernel.toml", C),
    "toml-command": Job("command.toml", CPU),
    "toml-opencl": Job("opencl.toml", OPENCL, needs="opencl"),
    "toml-cuda": Job("cuda.toml", CUDA, needs="cuda"),
    "t1-opencl": Job("t1-opencl.json", OPENCL, needs="opencl"),
    "t1-cuda": Job("t1-cuda.json", CUDA, STOPS_EARLY, "cuda"),
    "tvm-kernel": Job(tasks.tvm_kernel, CPU, FEW | {"trials": 3}, "models"),
    "tvm-by-hand": Job(tasks.tvm_kernel_by_hand, CPU, FEW | {"trials": 2}, "models", True),
    "templates": Job(tasks.layers_of("templates"), CPU, FEW | {"trials": 30}, "models"),
    "generated": Job(tasks.layers_of("generated"), CPU, FEW | {"trials": 4}, "models"),
    "own-template": Job(tasks.layers_of("own-template"), CPU, FEW | {"trials": 2}, "models", True),
}


async def run(job, records, *, one_trial=False):
    """Tunes in the current folder, and gives each task's result as JSON."""
    with _surroundings(job):
        if isinstance(job.tasks, str):
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in job.options.items()]
            found = aiotune_json("tune", job.tasks, "--records", records, *flags)
            return {
                task["name"]: {key: task[key] for key in [*RESULT.split(), "trials"]}
                for task in found
            }
        made = job.tasks()
        made = await made if inspect.isawaitable(made) else made
        options = job.options
        if one_trial:
            made, options = made[:1], {"trials": 1, "confirm": False, **GRID}
        async with at.Engine(records=records, workers=1, cores=job.cores, nice=0) as engine:
            result = await engine.start(made, **options).result()
    return {
        name: fields_of(task, RESULT)
        | {"trials": [fields_of(trial, TRIAL) for trial in task.trials]}
        for name, task in result.items()
    }


def copy_files(folder):
    """They are copied so that no digest can come to depend on where they lie."""
    return shutil.copytree(HERE / "files", folder, dirs_exist_ok=True)


@functools.cache
def lacks(need):
    """Why a job cannot run here. aiotune is not asked, or a fault of its own would be a skip."""
    if sys.platform != "linux":
        return "the jobs are Linux's"
    if need == "models" and os.uname().machine != "x86_64":
        return "the models are tuned for x86-64"
    package = {"opencl": "pyopencl", "cuda": "cuda-bindings", "models": "apache-tvm"}.get(need)
    if package and not any(importlib.metadata.distributions(name=package)):
        return f"needs {package}"
    if need == "opencl":
        code = "import pyopencl; print(pyopencl.get_platforms())"
        if (
            b"Portable"
            not in subprocess.run([sys.executable, "-c", code], capture_output=True).stdout
        ):
            return "needs PoCL"
    return None


@contextlib.contextmanager
def _surroundings(job):
    with mock.patch.dict(os.environ):
        for name in [*os.environ] if job.cores else ():
            if name.endswith("_NUM_THREADS"):
                del os.environ[name]
        if job.needs == "cuda":
            folder = Path("driver").absolute()
            folder.mkdir(exist_ok=True)
            source, library = HERE.parent / "fake_libcuda.c", folder / "libcuda.so.1"
            subprocess.run(["cc", "-shared", "-fPIC", source, "-ldl", "-o", library], check=True)
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            os.environ.update(LD_LIBRARY_PATH=str(folder), FAKE_GPUS="Fake A1")
        yield
