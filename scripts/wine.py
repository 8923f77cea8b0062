"""Runs the tests on Windows CPython under Wine, in a virtual environment, with MinGW's GCC.

python3 scripts/wine.py [PYTEST FLAGS]      run the tests
python3 scripts/wine.py python [WORDS]      run that Python

It needs `apt-get install --no-install-recommends wine wine64`, and micromamba. The rest is put in
.wine, or in the folder that AIOTUNE_WINE names, on first use.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import dev
from check_install import find_uv

ROOT = Path(__file__).resolve().parents[1]
HOME = Path(os.environ.get("AIOTUNE_WINE") or ROOT / ".wine").absolute()
BASE, MINGW, VENV = HOME / "python", HOME / "mingw", HOME / "venv"
SITE = VENV / "Lib" / "site-packages"
VERSION = "3.14"
# Dask waits for ever for a tick of a coarse clock, and Wine's is fine. The rest need a browser or
# a device.
LEFT_OUT = ("dask", "dask-jobqueue", "distributed", "playwright", "pyopencl")
# Extensions written in Rust, such as pydantic's, need this one function of a DLL that Wine 8 lacks.
RANDOM_BYTES = """#include <windows.h>
BOOLEAN WINAPI SystemFunction036(void *, ULONG);
__declspec(dllexport) BOOL ProcessPrng(void *to, SIZE_T n) { return SystemFunction036(to, n); }
"""


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def environment():
    folders = [BASE, BASE / "Library" / "bin", MINGW / "Library" / "mingw-w64" / "bin"]
    return os.environ | {
        "WINEPREFIX": str(HOME / "prefix"),
        "WINEDEBUG": os.environ.get("WINEDEBUG", "-all"),
        # Each stat asks the mount manager, which nearly doubles the time of an import.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,mountmgr.sys=;ucrtbase=n,b",
        "WINEPATH": ";".join(map(windows_path, folders)),
        "PYTHONPATH": windows_path(ROOT),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": windows_path(HOME / "bytecode"),
        "CC": "gcc",
        "CXX": "g++ -std=gnu++14",  # This GCC is so old that its default is C++98.
    }


def wine(*words):
    """Windows Python fails to start under Wine unless its standard streams are pipes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *words], env=environment(), **pipes) as process:
        process.stdin.close()
        while chunk := process.stdout.read1():
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
    return process.returncode


def add_random_bytes():
    (source := HOME / "random.c").write_text(RANDOM_BYTES)
    library = HOME / "prefix" / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
    if wine("gcc", "-shared", windows_path(source), "-o", windows_path(library)):
        sys.exit("MinGW's GCC does not run.")


def set_up():
    channel = ["--platform", "win-64", "--override-channels", "-c", "conda-forge"]
    for folder, package in ((BASE, f"python={VERSION}"), (MINGW, "m2w64-gcc")):
        subprocess.run(["micromamba", "create", "-qy", "-p", folder, *channel, package], check=True)
    # Wine 8 lacks a function of each of these, and Python can do without them.
    (BASE / "DLLs" / "_wmi.pyd").unlink(missing_ok=True)
    (BASE / "Lib" / "sitecustomize.py").write_text("import _winapi\ndel _winapi.CopyFile2\n")
    wine("wineboot", "-i")
    wine("winecfg", "-v", "win10")
    if wine(BASE / "python.exe", "-m", "venv", "--without-pip", windows_path(VENV)):
        sys.exit("Windows Python does not run.")
    add_random_bytes()


def install_packages():
    """Install what the test command would, with uv, as pip reads the markers as Linux does."""
    target = ["--python-platform", "x86_64-pc-windows-msvc", "--python-version", VERSION]
    target += ["--python", sys.executable, "--only-binary", ":all:", "--no-binary", "aiotune"]
    (excluded := HOME / "excluded.txt").write_text("\n".join(LEFT_OUT))
    wanted = dev.requirements("test", "win32", "amd64")
    command = [find_uv(HOME), "pip", "install", "--quiet", "--target", SITE, *target]
    subprocess.run([*command, "--excludes", excluded, "--editable", *wanted], cwd=ROOT, check=True)


def main(*words):
    for program in ("wine", "micromamba"):
        if not shutil.which(program):
            sys.exit(f"{program} is not installed.\n\n{__doc__}")
    if not (HOME / "ready").exists():
        HOME.mkdir(parents=True, exist_ok=True)
        set_up()
        (HOME / "ready").touch()
    install_packages()
    if words[:1] != ("python",):
        os.chdir(ROOT)
        words = ("python", "-m", "pytest", "-p", "no:cacheprovider", *words)
    sys.exit(wine(VENV / "Scripts" / "python.exe", *words[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
