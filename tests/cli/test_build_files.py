"""Exported headers, CMake and Make files are read back by the tools that they are for."""

import shutil
import subprocess
from pathlib import Path
from random import Random

import pytest

from aiotune.core import machine
from aiotune.core.trial import Status, Trial
from aiotune.records.record import Record, TaskKey
from tests.cli.commands import command

PIECES = [
    *"\\\"'$#@;%=:,()[]{}`?*/ \t\na1é",
    "$(shell touch ran)",
    "${X}",
    "@X@",
    "??/",
    "/*",
    "]]",
]
RNG = Random(0)
TEXTS = ["", *PIECES, *("".join(RNG.choices(PIECES, k=RNG.randint(2, 6))) for _ in range(300))]
KERNEL = {"flags": "", "arguments": ""}


def export(output, *configs, fingerprint=(), names="ab", workloads=({}, {}), flags=()):
    Path("tuning").mkdir(exist_ok=True)
    keys = [
        TaskKey(name, workload, machine.cpu_name(), dict(fingerprint))
        for name, workload in zip(names, workloads, strict=True)
    ]
    trials = [Trial(config, Status.OK, 1.0) for config in configs]
    Path("tuning/a.jsonl").write_text("".join(map(Record.to_line, map(Record, keys, trials))))
    return command("export", "-o", output, *flags)


def export_texts(output):
    assert export(output, {f"K{at}": text for at, text in enumerate(TEXTS)}).returncode == 0


def printed_by_c(body):
    Path("m.c").write_text(f'#include <stdio.h>\n#include "best.h"\nint main(void) {{ {body} }}')
    subprocess.run(["gcc", "-std=c11", "m.c", "-o", "m.exe"], check=True)
    return subprocess.check_output([Path("m.exe").absolute()], encoding="utf-8")


def test_text_in_a_header_stays_text():
    export_texts("best.h")
    body = "".join(f'printf("%s|", K{at});' for at in range(len(TEXTS)))
    assert printed_by_c(body).split("|")[:-1] == TEXTS


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_text_in_a_cmake_file_stays_text():
    export_texts("best.cmake")
    lines = [f'file(APPEND out "${{K{at}}}|")' for at in range(len(TEXTS))]
    opening = ["cmake_minimum_required(VERSION 3.10)", "include(best.cmake)"]
    Path("s.cmake").write_text("\n".join(["set(X wrong)", *opening, *lines]))
    subprocess.run(["cmake", "-P", "s.cmake"], check=True)
    assert Path("out").read_text("utf-8").split("|")[:-1] == TEXTS


@pytest.mark.skipif(not shutil.which("make"), reason="needs Make")
def test_text_in_a_make_file_stays_text():
    export_texts("best.mk")
    values = "".join(f"$(K{at})|" for at in range(len(TEXTS)))
    Path("Makefile").write_text(f"X := wrong\ninclude best.mk\n$(info |{values})\nall: ; @:\n")
    printed = subprocess.check_output(["make", "--no-print-directory"], encoding="utf-8")
    assert printed.split("|")[1:-1] == TEXTS
    assert not Path("ran").exists()


def test_a_kernels_header_has_the_macros_that_it_was_built_with():
    config = {"T": "unsigned char", "TILE": [4, 8], "FAST": True, "OFF": None, "NOTE": "a /* b"}
    export("best.h", config | {"SCALE": -0.5}, fingerprint=KERNEL)
    values = "OFF, TILE, TILE_1, FAST, NOTE, -SCALE"
    body = f'int OFF = sizeof(T); printf("%d %d %d %d %d %s %g", {values});'
    assert printed_by_c(body) == "1 4 8 8 1 a /* b 0.5"


def test_several_tasks_get_prefixes_and_what_is_ambiguous_is_refused():
    export("best.mk", {"max-size": 1}, {"max-size": 2}, names=["lz4 hc", "7z"])
    assert Path("best.mk").read_text().splitlines()[1:] == [
        "lz4_hc_max_size := 1",
        "_7z_max_size := 2",
    ]
    assert "would both be written as a_b" in export("best.mk", {"a-b": 1, "a.b": 2}).stderr
    sized = {"names": "aa", "workloads": [{"n": 1}, {"n": 2}]}
    assert "each of 2 workloads" in export("best.h", {"x": 1}, {"x": 2}, **sized).stderr
    assert "lz4_hc_max_size" in Path("best.mk").read_text()
    export("best.h", {"x": 1}, {"x": 2}, **sized, flags=["--task", "a (n=2)"])
    assert "#define x 2" in Path("best.h").read_text()


@pytest.mark.parametrize(
    ("before", "is_replaced"),
    [
        ("/* Stand-ins; tune to replace them. */\n#define K 1\n#define END ;\n", True),
        ("#pragma once\nstatic inline int twice(int x) { return 2 * x; }\n", False),
    ],
)
def test_a_header_replaces_macros_but_never_the_users_code(before, is_replaced):
    Path("best.h").write_text(before)
    done = export("best.h", {"K": 4})
    if is_replaced:
        assert "#define K 4" in Path("best.h").read_text()
    else:
        assert done.returncode == 2 and "code that aiotune did not write" in done.stderr
        assert Path("best.h").read_text() == before
