"""The manual's examples run, its commands parse, and its links lead somewhere."""

import contextlib
import gzip
import os
import re
import shlex
from pathlib import Path

import pytest

import aiotune as at
from aiotune import gpu, models, web
from aiotune.cli.parser import make_parser
from tests import kinds
from tests.helpers import ROOT, WINDOWS, aiotune, python, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def programs(page):
    """A block that does not open with an import continues the one before it, if there is one."""
    found = []
    for code in blocks(page, "py(?:thon)?"):
        continues = found and not code.startswith(("import ", "from "))
        found.append(f"{found.pop()}\n{code}" if continues else code)
    return found


def with_dask_scheduler(code, stack):
    from tests.runners.dask.dask_cluster import DaskCluster

    cluster = stack.enter_context(DaskCluster(Path.cwd()))
    cluster.add_worker()
    return code.replace("tcp://HOST:8786", cluster.address)


def with_slurm(code, stack):
    """`sbatch` runs a job on this machine, and `scancel` leaves it to end with its scheduler."""
    write("sbatch", '#!/bin/sh\nsh -c "$(cat "$1")" >/dev/null 2>&1 &\necho $!\n').chmod(0o755)
    write("scancel", "#!/bin/sh\n").chmod(0o755)
    config = """
        jobqueue:
          slurm:
            scheduler-options: {host: 127.0.0.1, dashboard_address: "127.0.0.1:0"}
            worker-extra-args: [--host=127.0.0.1, --no-dashboard, --dashboard-address=127.0.0.1:0]
            death-timeout: 30
    """
    environment = stack.enter_context(pytest.MonkeyPatch.context())
    environment.setenv("DASK_CONFIG", str(write("dask.yaml", config).absolute()))
    environment.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    return code


def with_opencl_kernel(code, stack):
    kinds.require_pocl()
    source = """
        __kernel void vector_add(__global float *c, __global float *a, __global float *b, int n) {
            for (int k = 0; k < tile; k++) {
                int i = (get_group_id(0) * tile + k) * block_size_x + get_local_id(0);
                if (i < n) c[i] = a[i] + b[i];
            }
        }"""
    write("add.cl", source)
    return code


def with_model(code, stack):
    from tests.models.onnx_models import save

    text = "(float[n,3,h,w] image) => (float[n,3,h,w] y) { y = Relu(image) }"
    save("model.onnx", text)
    return code.replace("seconds=120", "trials=2")


def with_exported_database(code, stack):
    from tests.models.onnx_models import save

    save("model.onnx", "(float[16,40] x) => (float[16,32] y) { y = MatMul(x, w) }", w=(40, 32))
    for words in (
        "tune model.onnx --no-templates --threads 1 --trials 1 --no-confirm",
        "export -o work_dir --model model.onnx --threads 1",
    ):
        assert aiotune(*words.split()).returncode == 0
    return (
        f"{code}\nassert any(f.attrs.get('tirx.is_scheduled') for f in module.functions.values())"
    )


def with_library(code, stack):
    from tests.models.runtime.programs import reversed_sum

    reversed_sum().write("service.so")
    return code


def with_recorded_space(code, stack):
    with gzip.open("convolution-A100.csv.gz", "wt") as file:
        file.writelines(["x,time_ms\n", *(f"{x},{1 + x % 7}\n" for x in range(80))])
    return code


SET_UPS = {
    "tcp://HOST:8786": with_dask_scheduler,
    "SLURMCluster": with_slurm,
    '"add.cl"': with_opencl_kernel,
    'extract_tasks("model.onnx"': with_model,
    'work_dir="work_dir"': with_exported_database,
    'load("service.so"': with_library,
    "convolution-A100.csv.gz": with_recorded_space,
}
"""What provides each file or server that an example expects its reader to have."""


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(programs(page))
    ],
)
def test_examples_run_cleanly(code):
    if "tvm" in code or "models" in code:
        pytest.importorskip("onnx")
    if WINDOWS and ("distributed" in code or "dask" in code):
        pytest.skip("needs a cluster")
    with contextlib.ExitStack() as stack:
        for mention, set_up in SET_UPS.items():
            if mention in code:
                code = set_up(code, stack)
        done = python(write("example.py", code))
    assert done.returncode == 0, done.stderr
    assert done.stderr == "" or "aiotune" not in code


def test_every_command_parses(capsys):
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    commands = [line.replace("$board", "") for line in lines if line.startswith("aiotune ")]
    assert len(commands) > 20
    for command in commands:
        try:
            make_parser().parse_args(shlex.split(command, comments=True)[1:])
        except SystemExit:
            pytest.fail(f"{command}\n{capsys.readouterr().err}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert len(named) > 20
    assert [
        name for name in named if not any((top / name).exists() for top in (ROOT, ROOT / "aiotune"))
    ] == []


def test_the_api_page_lists_exactly_the_public_names():
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    public = at.__all__ + models.__all__ + gpu.__all__ + web.__all__
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(public)
