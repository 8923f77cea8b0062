"""Runs every GPU test and benchmark, and prints a summary to paste into a report.

It uses the Python that runs it, installs nothing and needs no network. What lacks a package is
skipped, with the reason. With no GPU, it rehearses at a tiny size on OpenCL's CPU device.
The exit status is 1 if something failed or ran out of time, or if there is no device at all.
"""

import argparse
import contextlib
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
ESSENTIAL = "numpy", "anyio", "cloudpickle", "rich", "threadpoolctl"
REPORTED = re.compile(
    r"torch|triton|cupy.*|cuda-bindings|nvidia-cuda-nvrtc.*|pyopencl|kernel-tuner|xgboost.*|numpy"
    r"|apache-tvm"
)
TEST_SECONDS = 180  # For one file.
SHOWN_LINES, FAILURE_LINES, LINE_LENGTH = 50, 12, 200


@dataclass(frozen=True)
class Benchmark:
    name: str
    needs: tuple[str, ...]
    seconds: int
    """The benchmark is stopped after this long, and should take about two thirds of that."""
    on_cuda: str
    rehearsal: str
    on_opencl_gpu: str | None = None


BENCHMARKS = [
    Benchmark(
        "pace_vs_triton",
        ("torch", "triton"),
        seconds=100,
        on_cuda="--configs 48",
        rehearsal="--rehearse",
    ),
    Benchmark(
        "gpu_template_sweep",
        ("cuda.bindings",),
        seconds=60,
        on_cuda="--api cuda --configs 90",
        rehearsal="--configs 3",
        on_opencl_gpu="--configs 60",
    ),
    Benchmark(
        "gpu_templates_vs_vendor",
        ("torch",),
        seconds=180,
        on_cuda="--seconds 30 --batches 1 8",
        rehearsal="--rehearse --batches 1",
    ),
    Benchmark(
        "pace_opencl",
        ("kernel_tuner",),
        seconds=120,
        on_cuda="--cuda --rounds 1",
        rehearsal="--small --rounds 1",
    ),
]


@dataclass
class Outcome:
    name: str
    status: str
    """`ok`, `skipped`, `FAILED` or `TIMED OUT`."""
    lines: list[str]
    seconds: float = 0.0


class Session:
    """Runs commands one after another, within one deadline, and keeps their output."""

    def __init__(self, logs, seconds):
        self.logs, self.deadline = logs, time.monotonic() + seconds

    def run(self, name, words, limit, **variables):
        start = time.monotonic()
        if (limit := min(limit, self.deadline - start)) < 1:
            return Outcome(name, "TIMED OUT", ["No time was left. Run it alone, with --only."])
        print(f"{name} ...", file=sys.stderr, flush=True)
        paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        log = self.logs / f"{file_name(name)}.log"
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, *words],
                cwd=ROOT,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = "FAILED" if child.wait(limit) else "ok"
            except subprocess.TimeoutExpired:
                status = "TIMED OUT"
            finally:
                if child.poll() is None:
                    kill_group(child)
        lines = log.read_text("utf-8", "replace").strip().splitlines()
        return Outcome(name, status, lines, time.monotonic() - start)

    def test(self, file, device):
        name = file.relative_to(ROOT).as_posix()
        if not is_installed("pytest"):
            return Outcome(name, "skipped", ["needs pytest"])
        report = self.logs / f"{file_name(name)}.xml"
        report.unlink(missing_ok=True)
        words = ["-m", "pytest", "-p", "scripts.gpu_plugin", "-p", "no:cacheprovider", "-m", "gpu"]
        words += ["--verbose", f"--junitxml={report}", name]
        # Whatever plugins the machine has could raise warnings, which the tests take as errors.
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        if device.kind == "cpu":
            variables["AIOTUNE_TEST_OPENCL"] = "cpu"
        outcome = self.run(name, words, TEST_SECONDS, **variables)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        if cases and outcome.status != "TIMED OUT":
            outcome.status, outcome.lines = summarise_tests(cases, outcome.status)
        else:
            outcome.lines = outcome.lines[-FAILURE_LINES:]
        return outcome

    def benchmark(self, benchmark, device):
        name = f"benchmarks/{benchmark.name}.py"
        on_gpu = benchmark.on_cuda if device.api == "cuda" else benchmark.on_opencl_gpu
        flags = benchmark.rehearsal if device.kind == "cpu" else on_gpu
        if flags is None:
            return Outcome(name, "skipped", ["needs an NVIDIA GPU"])
        needs = [*benchmark.needs, *["cupy"] * ("--cuda" in flags)]
        if missing := [module for module in needs if not is_installed(module)]:
            return Outcome(name, "skipped", [f"needs {' and '.join(missing)}"])
        outcome = self.run(name, [name, *flags.split()], benchmark.seconds)
        if outcome.status == "ok" and any(line.startswith("skipped:") for line in outcome.lines):
            outcome.status = "skipped"
        outcome.name, outcome.lines = f"{name} {flags}", outcome.lines[-SHOWN_LINES:]
        return outcome


def kill_group(child):
    """Workers are in other groups, and end when they find that their host has gone."""
    with contextlib.suppress(ProcessLookupError):
        child.kill() if sys.platform == "win32" else os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def summarise_tests(cases, status):
    """The status and the lines for JUnit's test cases, given the `status` of pytest's process."""
    passed, failures, skips = 0, [], Counter()
    for case in cases:
        if faults := [*case.iter("failure"), *case.iter("error")]:
            message = faults[0].get("message", "")
            if message == "collection failure":
                message = faults[0].text.strip().rpartition("\n")[2]
            failures.append(f"{case.get('name')}: {' '.join(message.split())}")
        elif (skip := case.find("skipped")) is not None:
            # A file that was skipped as a whole has its reason only in the text.
            whole_file = re.search(r"Skipped: (.*)['\"]\)$", skip.text or "")
            skips[whole_file[1] if whole_file else skip.get("message")] += 1
        else:
            passed += 1
    lines = [f"{passed} passed, {len(failures)} failed, {skips.total()} skipped"]
    lines += [*failures[:FAILURE_LINES], *(f"{n} skipped: {why}" for why, n in skips.items())]
    return ("FAILED" if failures else status if passed else "skipped"), lines


def file_name(name):
    return name.removesuffix(".py").replace("/", "-")


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def gpu_test_files():
    """Only these are collected, since the others may import what the machine lacks."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [file for file in files if re.search(r"mark\.gpu\b", file.read_text("utf-8"))]


def find_device():
    """CUDA's first GPU, or else OpenCL's first device, or None; and why any before it is absent."""
    from aiotune.core.errors import InputError
    from aiotune.tasks.device import discovery

    reasons = []
    for api in ("cuda", "opencl"):
        try:
            return discovery.find(api, None)[0], reasons
        except InputError as error:
            reasons.append(str(error))
    return None, reasons


def describe_machine(device):
    import aiotune
    from aiotune.core import machine

    versions = {each.name: each.version for each in metadata.distributions() if each.name}
    packages = [
        f"{name} {version}"
        for name, version in sorted(versions.items())
        if REPORTED.fullmatch(name.lower().replace("_", "-"))
    ]
    lines = [
        f"aiotune {aiotune.__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"{machine.cpu_name()}, {machine.usable_cores()} cores",
        f"{device.name} ({device.driver})",
        ", ".join(packages),
    ]
    if not is_installed("xgboost"):
        lines.append("XGBoost is missing, so the benchmarks search with no cost model.")
    if device.kind == "cpu":
        lines.append("No GPU was found. This is a rehearsal, and its figures mean nothing.")
    return lines


def print_summary(heading, outcomes, seconds):
    print("```", *heading, sep="\n")
    for outcome in outcomes:
        print(f"\n{outcome.status}: {outcome.name} ({outcome.seconds:.0f} s)")
        for line in filter(None, outcome.lines):
            print(f"  {line[:LINE_LENGTH]}")
    counts = Counter(outcome.status for outcome in outcomes)
    print(
        f"\n{', '.join(f'{n} {status}' for status, n in counts.items())}, in {seconds:.0f} s\n```"
    )


def main():
    parser = argparse.ArgumentParser(prog="scripts/dev.py gpu", description=__doc__)
    parser.add_argument("--only", default="", help="run only the files with this in their path")
    parser.add_argument("--seconds", type=float, default=570, help="for everything (570)")
    parser.add_argument("--logs", type=Path, help="a folder for the full output of each part")
    flags, start = parser.parse_args(), time.monotonic()
    if missing := [module for module in ESSENTIAL if not is_installed(module)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}, which aiotune cannot do without.")
    files = [file for file in gpu_test_files() if flags.only in file.relative_to(ROOT).as_posix()]
    benchmarks = [each for each in BENCHMARKS if flags.only in f"benchmarks/{each.name}.py"]
    if not files and not benchmarks:
        sys.exit(f"No GPU test or benchmark has {flags.only!r} in its path.")
    sys.path.insert(0, str(ROOT))
    device, reasons = find_device()
    if device is None:
        sys.exit("\n".join(["Nothing was run.", *reasons]))
    logs = (flags.logs or Path(tempfile.mkdtemp(prefix="aiotune-gpu-"))).absolute()
    logs.mkdir(parents=True, exist_ok=True)
    session, outcomes = Session(logs, flags.seconds - (time.monotonic() - start)), []
    try:
        outcomes.extend(session.test(file, device) for file in files)
        outcomes.extend(session.benchmark(benchmark, device) for benchmark in benchmarks)
    except KeyboardInterrupt:
        outcomes.append(Outcome("the rest", "FAILED", ["It was interrupted."]))
    print_summary([*describe_machine(device), *reasons], outcomes, time.monotonic() - start)
    print(f"The full output is in {logs}", file=sys.stderr)
    sys.exit(any(outcome.status not in ("ok", "skipped") for outcome in outcomes))


if __name__ == "__main__":
    main()
