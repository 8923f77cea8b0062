"""C programs that link a library, on this machine and on emulated CPUs."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from aiotune import InputError, models
from aiotune.models.backend.library import write_header
from tests.helpers import ROOT
from tests.models.runtime import programs
from tests.models.runtime.programs import Builder, N

EXAMPLE, ARM = ROOT / "examples" / "run_model.c", "aarch64-linux-gnu-gcc"
TABLE = np.arange(10, dtype="f") + 0.5


def needs(*commands):
    missing = platform.machine() != "x86_64" or not all(map(shutil.which, commands))
    return pytest.mark.skipif(missing, reason=f"needs {' and '.join(commands)}")


def build(builder, source=EXAMPLE, compiler="cc", **options):
    builder.write("model.so", compiler=compiler, threads=2, **options)
    write_header(Path("model.h"), builder.program)
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I."]
    flags += ["-D__USE_MINGW_ANSI_STDIO"] if sys.platform == "win32" else []
    subprocess.run([compiler, *flags, source, "./model.so", "-o", "program"], check=True)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return (done.stdout + done.stderr).strip()


def test_the_example_runs_and_the_library_needs_only_the_c_library():
    build(programs.reversed_sum())
    assert run("./program", "3") == "y float32[3] 3 3 3"
    if sys.platform != "linux":
        return
    needed = {
        line.split("[")[1]
        for line in run("readelf", "-d", "model.so").splitlines()
        if "(NEEDED)" in line
    }
    assert all(
        name.startswith(("libc.", "libm.", "libdl.", "libpthread.", "ld-")) for name in needed
    )


def test_a_name_stays_text_in_the_header():
    builder = Builder()
    x = builder.input("*/\n#error \\\né", N)
    build(builder.output("y??/", builder.call("add", x, x)))
    assert run("./program") == "y??/ float32[1] 2"


def test_one_program_opens_several_libraries_and_gets_clear_errors():
    damaged = bytearray(programs.with_piece(TABLE).write("piece.so").read_bytes())
    damaged[5000] ^= 1
    Path("damaged.so").write_bytes(damaged)
    build(programs.look_up(TABLE), Path(__file__).with_name("two_models.c"))
    assert run("./program").splitlines() == [
        "3 Cannot read missing.so: No such file or directory.",
        "3 damaged.so is not a library that `aiotune compile` made for this machine: its code is "
        "damaged",
        "5.5",
        "1 Output 'y' has shape [2], but these inputs give [1].",
        "5 piece.so cannot run alone: load it with aiotune.models.load, or give a fallback "
        "callback. Its first part without kernels is ONNX Runtime: Gather /g.",
        "-10",
        "2 add",
        "5 The callback failed to run ONNX Runtime: Gather /g.",
    ]


@needs("qemu-x86_64")
def test_an_older_x86_cpu_gets_an_error():
    build(programs.look_up(TABLE), features=("sse4.2", "avx2", "fma"))
    assert run("qemu-x86_64", "-cpu", "Nehalem", "./program").endswith("CPU lacks avx2, fma.")
    assert run("qemu-x86_64", "-cpu", "max", "./program") == "y float32[1] 1.5"


@needs(ARM, "qemu-aarch64")
def test_a_cross_compiled_library_runs_on_arm_cpus_that_have_its_features():
    build(programs.reversed_sum(), compiler=ARM, features=("dotprod", "fullfp16"))
    root = Path(run(ARM, "-print-file-name=libc.so.6")).resolve().parents[1]
    emulator = ["qemu-aarch64", "-L", root, "-cpu"]
    assert run(*emulator, "cortex-a76", "./program", "5000") == "y float32[5000]" + " 3" * 8
    assert run(*emulator, "cortex-a53", "./program").endswith("CPU lacks dotprod, fullfp16.")
    with pytest.raises(InputError, match="compiled for test-cpu, but this machine is x86_64"):
        models.load("model.so")
