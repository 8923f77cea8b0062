"""The runtime with other compilers, and for other systems than this one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from aiotune import InputError, models
from aiotune.models.backend import link, targets
from aiotune.models.backend.library import write_header
from aiotune.models.types import AMX
from tests.helpers import write
from tests.models.runtime import programs
from tests.models.runtime.programs import assert_sums
from tests.models.runtime.test_c_interface import EXAMPLE, build, needs, run

MINGW = "x86_64-w64-mingw32-gcc"
MINGW_HEADERS = Path("/usr/x86_64-w64-mingw32/include")
STRICT = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]


@needs("clang")
def test_clang_builds_a_runtime_that_serves_c_and_python_on_two_threads():
    build(programs.reversed_sum(), compiler="clang")
    assert run("./program", "5000") == "y float32[5000]" + " 3" * 8
    assert b"clang version" in link.runtime_object(["clang"]).read_bytes()
    assert_sums(models.load("model.so"), 100_000)


def test_no_file_in_the_working_folder_is_taken_for_the_runtimes(monkeypatch, tmp_path):
    monkeypatch.setenv("AIOTUNE_CACHE_DIR", str(tmp_path / "José's cache"))
    for file in link.RUNTIME_SOURCES.iterdir():
        write(file.name, "#error This is the user's file.")
    programs.reversed_sum().write("sums.so")
    assert_sums(models.load("sums.so"), 100)


@needs("clang")
@pytest.mark.parametrize("target", [[], ["--target=x86_64-w64-mingw32"]], ids=["here", "windows"])
def test_each_file_compiles_with_no_warning(target):
    if target and not MINGW_HEADERS.exists():
        pytest.skip("needs MinGW's headers")
    subprocess.run(["clang", *target, *STRICT, *link.RUNTIME_SOURCES.glob("*.c")], check=True)


@needs(MINGW)
def test_a_dll_is_cross_compiled_that_needs_only_windows_and_is_refused_here():
    builder = programs.reversed_sum()
    builder.write("sums.dll", compiler=MINGW)
    write_header(Path("model.h"), builder.program)
    subprocess.run([MINGW, "-I.", EXAMPLE, "sums.dll", "-o", "program.exe"], check=True)

    def imports(file):
        return set(re.findall(r"dll name: (\S+)", run(MINGW[:-3] + "objdump", "-p", file).lower()))

    assert imports("sums.dll") == {"kernel32.dll", "msvcrt.dll"}
    assert "sums.dll" in imports("program.exe")
    with pytest.raises(InputError, match="compiled for Windows, but this machine runs Linux"):
        models.load("sums.dll")


@pytest.mark.skipif(sys.platform == "win32", reason="the compiler is a shell script")
def test_apples_linker_gets_its_own_flags_and_the_librarys_name():
    script = '#!/bin/sh\n[ "$1" = -dumpmachine ] && echo arm64-apple-darwin24 || echo "$@" >words\n'
    os.chmod(compiler := os.path.abspath(write("apple-cc", script)), 0o755)
    link.link_objects([Path("kernel.o")], [compiler], Path("folder/bert.dylib"))
    words = Path("words").read_text()
    assert "-install_name @rpath/bert.dylib" in words and "-Wl," not in words


def test_the_large_stack_is_one_that_windows_allows():
    script = """
        import threading

        def as_on_windows(size=0, set_size=threading.stack_size):
            if size >= 256 << 20:
                raise ValueError(f"size not valid: {size} bytes")
            return set_size(size)

        import aiotune.models.tuning
        sys.platform, threading.stack_size = "win32", as_on_windows
        from aiotune.models.tuning.large_stack import on_large_stack

        def depth(count):
            return count and 1 + depth(count - 1)

        print(on_large_stack(depth)(50_000))
    """
    assert programs.in_new_process(script) == "50000"


def test_targets_for_apples_cpus_and_for_windows_are_known_and_not_run_here():
    mac = targets.resolve("llvm -mtriple=arm64-apple-macos -mcpu=apple-m1", 1)
    assert "dotprod" in mac.cpu.features and "i8mm" not in mac.cpu.features
    windows = targets.resolve("llvm -mtriple=x86_64-w64-windows-gnu -mcpu=sapphirerapids", 1)
    assert AMX not in windows.cpu.features
    if sys.platform == "linux":
        assert mac.unsupported_reason and windows.unsupported_reason
