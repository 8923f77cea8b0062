"""Checks aiotune as users get it. It needs git and a C compiler, and fetches uv if there is none.

It builds the sdist and, from that, the wheel. Outside the checkout and with no extras, it installs
the wheel and a git URL, and tunes the starter with each. Then it runs some of the tests on the
lowest versions that pyproject.toml allows. Last, it resolves the test command's packages for other
systems, and the extras beside PyTorch, without installing them.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dev

ROOT = Path(__file__).resolve().parents[1]
BIN = "Scripts" if os.name == "nt" else "bin"
MOST_MEGABYTES = 300
PLATFORMS = {
    "aarch64-apple-darwin": ("darwin", "arm64"),
    "x86_64-apple-darwin": ("darwin", "x86_64"),
    "x86_64-pc-windows-msvc": ("win32", "AMD64"),
}
PYTHONS = ("3.11", "3.14")
TORCH_FOR_CUDA = {"12": "torch==2.10.0", "13": "torch==2.13.0"}
LOWEST_EXTRAS = ("web", "dask")
TEST_TOOLS = ("httpx", "hypothesis", "psutil", "pytest", "pytest-asyncio", "pytest-xdist")
LOWEST_TESTS = (
    "tests/cli/test_cli.py::test_on_a_terminal_progress_is_live",
    "tests/engine/test_engine.py::test_cancel_keeps_the_best_so_far",
    "tests/engine/test_engine.py::test_the_callers_exception_comes_out_unwrapped",
    "tests/engine/test_hosts.py::test_closures_work_with_no_main_guard_and_the_host_stays_light",
    "tests/search/test_surrogate.py::test_a_users_feature_reveals_what_the_knobs_hide",
    "tests/measure/test_check.py",
    "tests/tasks/files/test_task_files.py::test_several_c_tasks_are_tuned_and_checked",
    "tests/cli/test_completion.py",
    "tests/web/test_web.py::test_a_run_from_start_to_best_under_a_prefix_and_again_after_a_restart",
    "tests/web/test_web.py::test_bad_requests_are_refused_with_their_cause_and_start_nothing",
    "tests/runners/dask/test_dask.py::test_faults_are_contained_remotely_and_the_records_resume_here",
)


def run(*words, cwd, status=0, stdin=None):
    """What the command prints, on standard output if it is meant to succeed."""
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    hidden += ("PYTHONDONTWRITEBYTECODE",)  # Or each worker would compile NumPy afresh.
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    env["MACOSX_DEPLOYMENT_TARGET"] = "14.0"  # The oldest that ONNX Runtime has wheels for.
    done = subprocess.run(
        words, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, errors="replace"
    )
    require(
        done.returncode == status,
        f"{' '.join(map(str, words))} ended with {done.returncode}:\n{done.stdout}{done.stderr}",
    )
    return done.stderr if status else done.stdout


def require(condition, complaint):
    if not condition:
        sys.exit(f"Failed: {complaint}")


def find_uv(work):
    beside = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if found := shutil.which("uv", path=beside):
        return found
    run(sys.executable, "-m", "venv", "tools", cwd=work)
    run(work / "tools" / BIN / "python", "-m", "pip", "install", "uv", cwd=work)
    return work / "tools" / BIN / "uv"


def commit_working_tree(work):
    """A repository of its own, since the checkout may be shallow, or have changes."""
    repository = work / "repository"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in (name for name in listed.split("\0") if (ROOT / name).is_file()):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    settings = ("-c", "user.name=check", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), ("commit", "--no-verify", "-m", "Check")):
        run("git", *settings, *words, cwd=repository)
    return repository


def build(uv, repository, work):
    run(uv, "build", "--python", sys.executable, "--out-dir", work / "dist", cwd=repository)
    (wheel,), (sdist,) = (work / "dist").glob("*.whl"), (work / "dist").glob("*.tar.gz")
    files = (path for path in (repository / "aiotune").rglob("*") if path.is_file())
    wanted = {path.relative_to(repository).as_posix() for path in files} | {"aiotune/py.typed"}
    with zipfile.ZipFile(wheel) as packed, tarfile.open(sdist) as source:
        for path, names in ((wheel, packed.namelist()), (sdist, source.getnames())):
            require(any(name.endswith("/LICENSE") for name in names), f"{path.name} has no licence")
        require(not (lost := wanted - {*packed.namelist()}), f"the wheel lacks {sorted(lost)}")
    return wheel


def install(uv, folder, *words):
    run(uv, "venv", "--python", sys.executable, folder, cwd=folder.parent)
    run(uv, "pip", "install", "--python", folder, *words, cwd=folder.parent)
    return folder / BIN


def weigh(uv, folder):
    """The megabytes of a plain install, before Python has compiled any of it."""
    listed = json.loads(run(uv, "pip", "list", "--format=json", "--python", folder, cwd=folder))
    nvidia = [found["name"] for found in listed if re.match("nvidia|cuda", found["name"])]
    require(not nvidia, f"the plain install brings {nvidia}")
    files = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    megabytes = sum(file.lstat().st_size for file in files) / 1e6
    require(megabytes < MOST_MEGABYTES, f"the plain install is {megabytes:.0f} MB")
    return megabytes


def use(programs, version):
    """As a new user would."""
    aiotune, home = programs / "aiotune", programs.parents[1] / f"{programs.parent.name} café"
    home.mkdir()
    shown = run(aiotune, "--version", cwd=home).strip()
    require(shown == f"aiotune {version}", f"--version gives {shown!r}")
    run(aiotune, "init", cwd=home)
    (tuned,) = json.loads(run(aiotune, "tune", "--json", cwd=home))
    require(tuned["config"] and tuned["check"] == "reference", f"the starter gives {tuned}")
    return home


def name_missing_extras(programs, home):
    aiotune = programs / "aiotune"
    (home / "model.onnx").write_bytes(b"\x08\x09")
    needs = {
        "web": ("serve",),
        "dask": ("tune", "--scheduler", "tcp://127.0.0.1:1"),
        "models": ("tune", "model.onnx"),
        "opencl": ("tune", "opencl"),
        "cuda": ("tune", "cuda"),
    }
    for kind in ("opencl", "cuda"):
        run(aiotune, "init", kind, "--kind", kind, cwd=home)
    for extra, words in needs.items():
        said = run(aiotune, *words, cwd=home, status=2)
        require(re.search(rf"pip install .*\[{extra}\]", said), f"without {extra}, it says {said}")


def lowest_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    extras = project["project"]["optional-dependencies"]
    tools = [
        requirement
        for requirement in project["dependency-groups"]["test"]
        if re.match(r"[\w-]+", requirement)[0] in TEST_TOOLS
    ]
    stated = [requirement for extra in LOWEST_EXTRAS for requirement in extras[extra]]
    return [*project["project"]["dependencies"], *stated, *tools]


def test_lowest(uv, wheel, repository, work):
    # Named one by one, as uv takes only what it is given for direct.
    words = ("--resolution", "lowest-direct", wheel, *lowest_requirements())
    programs = install(uv, work / "lowest", *words)
    shutil.rmtree(repository / "aiotune")  # So that the tests find the installed one.
    report = run(
        programs / "pytest", "-q", "--tb=short", "--numprocesses=2", *LOWEST_TESTS, cwd=repository
    )
    return report.strip().splitlines()[-1]


def resolve(uv, wheel, requirements, platform, python):
    """The version of each package, from wheels alone. `.` stands for aiotune."""
    wanted = "\n".join(
        re.sub(r"^\.(\S*)", rf"aiotune\1 @ {wheel.as_uri()}", r) for r in requirements
    )
    flags = ["--python-platform", platform, "--python-version", python, "--python", sys.executable]
    flags += ["--only-binary=:all:", "--no-header", "--no-annotate"]
    pins = run(uv, "pip", "compile", *flags, "-", stdin=wanted, cwd=wheel.parent)
    return dict(re.findall(r"^(\S+)==(\S+)", pins, re.MULTILINE))


def resolve_beside_torch(uv, wheel, cuda):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    torch, target = TORCH_FOR_CUDA[cuda], ("x86_64-manylinux_2_28", PYTHONS[0])
    alone = resolve(uv, wheel, [torch], *target)
    both = resolve(uv, wheel, [torch, f".[{','.join(project['optional-dependencies'])}]"], *target)
    require(both["cuda-bindings"].startswith(f"{cuda}."), f"{torch} is not for CUDA {cuda}")
    # The builds of NCCL for CUDA 12 and 13 are different packages with the same files.
    added = [name for name in both.keys() - alone.keys() if "nccl" in name]
    require(not added, f"beside {torch}, the extras bring {added}")


def resolve_everywhere(uv, wheel):
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(resolve_beside_torch, uv, wheel, cuda) for cuda in TORCH_FOR_CUDA]
        for platform, names in PLATFORMS.items():
            wanted = dev.requirements("test", *names)
            jobs += [pool.submit(resolve, uv, wheel, wanted, platform, v) for v in PYTHONS]
        for job in jobs:
            job.result()


def main():
    start = time.monotonic()

    def passed(what):
        print(f"[{time.monotonic() - start:3.0f} s] {what}", flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        work = Path(folder).resolve()
        uv, repository = find_uv(work), commit_working_tree(work)
        wheel = build(uv, repository, work)
        version = wheel.name.split("-")[1]
        passed(f"Built the sdist and {wheel.name}")
        programs = install(uv, work / "wheel", wheel)
        passed(f"The plain install is {weigh(uv, work / 'wheel'):.0f} MB, and none of it NVIDIA's")
        name_missing_extras(programs, use(programs, version))
        passed("From the wheel, the starter tunes, and each missing extra names its command")
        use(install(uv, work / "git", f"git+{repository.as_uri()}"), version)
        passed("From a git URL, the starter tunes")
        passed(f"With the lowest versions: {test_lowest(uv, wheel, repository, work)}")
        resolve_everywhere(uv, wheel)
        passed("The tests' packages resolve for macOS and Windows, and the extras beside PyTorch")


if __name__ == "__main__":
    main()
