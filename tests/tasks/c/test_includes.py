import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import aiotune as at
from aiotune.tasks.c import toolchain
from aiotune.tasks.fingerprint import digest
from tests.helpers import WINDOWS, tune_one

PASTE = "#define S_(x) #x\n#define S(x) S_(x)\n#define C_(a, b) a##b\n#define C(a, b) C_(a, b)\n"
BY_TILE = PASTE + "#include S(C(tile_, K).h)"
TILES = {"tile_1.h": "", "tile_2.h": ""}
# The source, its flags, the project's other files, and the file that is edited.
WAYS = {
    "comment before": ('/* c */ # /* c */ include "a.h"', [], {}, "a.h"),
    "continued line": ('#inc\\\nlude "a.h"', [], {}, "a.h"),
    "byte-order mark": (
        '#if K == 3\n#include "a.h"\n#endif',
        [],
        {"a.h": '\ufeff#include "b.h"'},
        "b.h",
    ),
    "macro in a branch": ('#if K == 2\n#define H "a b$.h"\n#include H\n#endif', [], {}, "a b$.h"),
    "pasted from a knob": (BY_TILE, [], TILES, "tile_3.h"),
    "pasted in a branch": (PASTE + "#if K == 3\n#include S(a.h)\n#endif", [], {}, "a.h"),
    "pasted twice": (BY_TILE, [], {"tile_3.h": "#include S(C(in_, J).h)"}, "in_6.h"),
    "after an error": ('#error no\n#include "gone.h"\n' + BY_TILE, ["-Werror"], {}, "tile_3.h"),
    "folder with spaces": (BY_TILE, ["-isystem", "my inc#"], {}, "my inc#/tile_2.h"),
    "forced": ("", ["-Iinc", "-includea.h"], {"inc/a.h": BY_TILE}, "inc/tile_2.h"),
    "response file": ("", ["@flags.rsp"], {}, "flags.rsp"),
    "in a response file": ("#include <a.h>", ["@f"], {"f": "@g", "g": "-I'my inc'"}, "my inc/a.h"),
    "searched last": ("#include <a.h>", ["-idirafter", "inc"], {}, "inc/a.h"),
    "next": ("#include <a.h>", ["-Ix", "-Iy"], {"x/a.h": "#include_next <a.h>"}, "y/a.h"),
    "shadowed": ("#include <a.h>", ["-Iinc"], {"a.h": ""}, "inc/a.h"),
    "CPATH": ("#if K == 2\n#include <a.h>\n#endif", [], {}, "cpath/a.h"),
    "C_INCLUDE_PATH": (BY_TILE, [], {}, "c_include/tile_2.h"),
}
SPACE = {"K": [1, 2, 3], "J": [5, 6]}


def create(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n", encoding="utf-8")


def kernel(flags=(), space=SPACE, **options):
    return at.CKernel(Path("k.c"), "f", space, flags=flags, **options)


def command(flags=()):
    return at.Command(
        [sys.executable], [sys.executable, "-DK={K}", "-D", "J={J}", *flags, "k.c"], SPACE
    )


def source_of(task):
    return task.plan().fingerprint["source"]


def compiler_version():
    return int(subprocess.check_output(["cc", "-dumpversion"], text=True).split(".")[0])


@pytest.fixture
def project(monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    monkeypatch.setenv("CPATH", "cpath")
    monkeypatch.setenv("C_INCLUDE_PATH", "c_include")


@pytest.mark.parametrize("make", [kernel, command])
@pytest.mark.parametrize("way", WAYS)
def test_an_edit_to_an_included_file_counts_and_a_move_does_not(project, monkeypatch, way, make):
    source, flags, files, edited = WAYS[way]
    create({"k.c": source + "\nvoid f(void) {}", edited: "", "unrelated.h": "", **files})
    before = source_of(make(flags))
    if way != "after an error" or compiler_version() >= 8:  # Or else all neighbours count.
        create({"unrelated.h": "int x;"})
    monkeypatch.chdir(shutil.copytree(".", "../moved to"))
    assert source_of(make(flags)) == before
    create({edited: "-DEDITED"})
    assert source_of(make(flags)) != before


@pytest.mark.parametrize("way", WAYS)
def test_a_host_with_no_compiler_still_finds_the_files_to_send(project, monkeypatch, way):
    source, flags, files, edited = WAYS[way]
    create({"k.c": source + "\nvoid f(void) {}", edited: "", **files})
    with_compiler = kernel(flags).files()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert Path(edited).resolve() in with_compiler
    assert set(kernel(flags).files()) == set(with_compiler)


def test_files_that_are_spelt_out_keep_their_fingerprint(project):
    source = '#include <stdio.h>\n#include "z.h"\n#if 0\n#include <a.h>\n#endif\n#include H'
    create({"k.c": source, "z.h": '#include "m.h"', "m.h": "// m", "i/a.h": "// a", "h.h": "// h"})
    task = kernel(["-Ii", "-MD"], {"H": ['"h.h"', "<math.h>"]})
    contents = [Path(name).read_bytes() for name in ("h.h", "z.h", "i/a.h", "m.h")]
    assert source_of(task) == digest((f"{source}\n".encode(), contents, "f", False))
    assert not [*Path().glob("*.d")]


def test_a_knob_with_too_many_values_to_try_counts_every_file_that_it_may_name(project):
    create({"k.c": BY_TILE, "tile_900.h": ""})
    before = source_of(task := kernel(space={"K": range(1000)}))
    create({"tile_900.h": "int x;"})
    assert source_of(task) != before


@pytest.mark.skipif(WINDOWS, reason="the wrapper is a shell script")
def test_a_folder_that_only_a_compiler_wrapper_knows_is_searched(project):
    real = toolchain.find(None, cplusplus=False).command[0]
    create({"k.c": "#if K == 2\n#include <a.h>\n#endif", "hidden/a.h": ""})
    create({"wrap": f'#!/bin/sh\nexec "{real}" -Ihidden "$@"'})
    Path("wrap").chmod(0o755)
    before = source_of(task := kernel(compiler="./wrap"))
    create({"hidden/a.h": "int x;"})
    assert source_of(task) != before


async def test_a_command_is_built_with_the_headers_that_its_knobs_choose(project):
    main = BY_TILE + "\n#include <way.h>\nint main(void) { return TILE + WAY; }"
    create({f"tile_{k}.h": "#define TILE 0" for k in (1, 2)} | {"f.rsp": "main.c -o main"})
    create({f"{way}/way.h": "#define WAY 0" for way in "xy"} | {"main.c": main})
    build = [*toolchain.find(None, cplusplus=False).command, "-DK={K}", "-I{way}", "@f.rsp"]
    task = at.Command(["./main"], build, {"K": [1, 2], "way": ["x", "y"]})
    result = await tune_one(task, confirm=False)
    assert [trial.status for trial in result.trials] == ["ok"] * 4


def test_a_device_kernels_computed_headers_are_found(project):
    create({"k.cl": BY_TILE, "tile_2.h": "\ufeff#include <more.clh>", "more.clh": ""})
    task = at.OpenCLKernel(Path("k.cl"), "f", SPACE, global_size=1)
    assert Path("more.clh").resolve() in task.files()
