"""A library's file: what is stored in it, and what is refused."""

import os
import platform
import random
import shutil
import struct
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from aiotune import InputError, models
from aiotune.models.backend import link
from aiotune.models.backend.host_support import INSTRUCTION_SETS, host_features
from aiotune.models.runtime import c_interface, file_format
from tests.helpers import WINDOWS
from tests.models.runtime import programs
from tests.models.runtime.programs import Builder, assert_sums, floats, needs_linux

REFUSED = "not a library that `aiotune compile` made|Upgrade aiotune"
IDS = {"ids": np.array([0, 7])}
LARGE = 500_000


def test_a_flipped_bit_anywhere_is_refused_and_damaged_code_is_not_loaded(monkeypatch):
    good, rng, loaded = programs.look_up(floats(5000)).write().read_bytes(), random.Random(0), []
    weights, manifest = struct.unpack_from("<QQ", good, -29)
    load_code = c_interface.load_code
    monkeypatch.setattr(c_interface, "load_code", lambda c: load_code(loaded.append(c) or c))
    for place in [*rng.sample(range(len(good)), 150), *range(manifest - 100, len(good))]:
        bad = bytearray(good)
        bad[place] ^= 1 << rng.randrange(8)
        Path("bad.so").write_bytes(bad)
        with pytest.raises(InputError, match=REFUSED):
            models.load("bad.so")
    assert set(loaded) == {good[:weights]}


def test_weights_that_are_swapped_or_both_negated_are_refused():
    table = floats(LARGE)
    good = programs.look_up(table).write().read_bytes()
    negated = table.copy()
    negated[[1, 3]] *= -1
    for changed in negated, np.roll(table, 2):
        Path("bad.so").write_bytes(good.replace(table.tobytes(), changed.tobytes()))
        with pytest.raises(InputError, match="its weights are damaged"):
            models.load("bad.so")


def test_a_file_that_is_cut_or_of_another_kind_is_refused():
    good = programs.reversed_sum().write().read_bytes()
    for bad in b"", b"text", good[:100], good[:-1], good[8:], good + b"\n", good[:999] + good[-29:]:
        Path("bad.so").write_bytes(bad)
        with pytest.raises(InputError, match=REFUSED):
            models.load("bad.so")
    with pytest.raises(InputError, match="it is not a file"):
        models.load(".")


def test_a_newer_file_says_to_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_format, "VERSION", 3)
        path = programs.reversed_sum().write()
    with pytest.raises(InputError, match=r"compiled by a newer aiotune\. Upgrade aiotune\."):
        models.load(path)


def test_equal_constants_are_stored_once_and_nearly_equal_ones_are_not():
    table, builder = floats(LARGE), Builder()
    nearly = table.copy()
    nearly.view(np.int32)[12_345] ^= 1
    x, tables = builder.input("x", LARGE), [table, table.copy(), nearly, np.repeat(table, 2)[::2]]
    for index, array in enumerate(tables):
        builder.output(f"y{index}", builder.call("add", x, builder.constant(array)))
    path = builder.write()
    assert round(path.stat().st_size / table.nbytes) == 2
    np.testing.assert_array_equal(models.load(path)(x=np.zeros_like(table)), tables)


def test_weights_are_written_one_array_at_a_time():
    builder = Builder()
    value = builder.input("x", LARGE)
    for index in range(12):
        weights = np.broadcast_to(np.float32(index), LARGE)
        value = builder.call("add", value, builder.constant(weights))
    builder.output("y", value)
    tracemalloc.start()
    try:
        path = builder.write()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert set(models.load(path)(x=np.zeros(LARGE, "f"))[0]) == {66}


@needs_linux
def test_weights_are_mapped_and_aligned():
    builder = Builder()
    for index, size in enumerate([3, LARGE]):
        weights = builder.constant(floats(size))
        builder.output(f"y{index}", builder.call("address", weights, sizes=[1], dtype="int64"))
    model = builder.load()
    (line,) = (line for line in open_maps() if line.endswith(os.path.abspath("m.so")))
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    assert line.split()[1] == "r--s"
    assert all(start < address < end and address % 64 == 0 for (address,) in model())


def open_maps():
    return Path("/proc/self/maps").read_text().splitlines()


def test_two_versions_of_one_path_are_loaded_at_once():
    table = floats(LARGE)
    old = programs.look_up(table).load()
    programs.reversed_sum().write("new.so").replace("m.so")
    assert_sums(models.load("m.so"))
    np.testing.assert_array_equal(old(IDS)[0], table[IDS["ids"]])


@pytest.mark.skipif(WINDOWS, reason="there the file is copied")
@pytest.mark.parametrize("new_size", [LARGE, 9])
def test_a_mapped_file_that_is_overwritten_in_place_is_an_error(new_size):
    model = programs.look_up(floats(LARGE)).load()
    os.utime("m.so", (0, 0))
    assert model(IDS)[0][0] == floats(1)[0]
    shutil.copyfile(programs.look_up(floats(new_size, 1)).write("new.so"), "m.so")
    with pytest.raises(InputError, match="overwritten while it was loaded"):
        model(IDS)


def test_a_small_file_may_be_overwritten_in_place():
    model = programs.reversed_sum().load()
    Path("m.so").write_bytes(b"")
    assert_sums(model)


@needs_linux
def test_loading_needs_no_extra_and_no_temporary_folder():
    programs.look_up(np.arange(9, dtype="f")).write()
    programs.with_piece(floats(9)).write("piece.so")
    script = """
        import tempfile
        tempfile.tempdir = "absent"
        extras = ["tvm", "tvm_ffi", "onnx", "onnx_ir", "onnxruntime"]
        sys.modules.update(dict.fromkeys(extras))
        print(models.load("m.so")(ids=np.array([7]))[0])
        assert not sys.modules.keys() & {"asyncio", "aiotune.tasks", "aiotune.models.compile"}
        try:
            models.load("piece.so")
        except ImportError as error:
            print(error)
    """
    found, error = programs.in_new_process(script).splitlines()
    assert found == "[7.]"
    assert "(Gather /g)" in error and error.endswith("install onnxruntime")


@needs_linux
def test_a_system_without_memory_files_loads_a_temporary_copy(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    assert_sums(programs.reversed_sum().load())


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the features are x86's")
def test_the_features_that_this_cpu_lacks_are_named():
    arm = {"dotprod", "fullfp16", "fp16fml", "rdm", "i8mm", "sha3", "sve", "sve2"}
    wanted = sorted(INSTRUCTION_SETS - arm)
    with pytest.raises(InputError, match="compiled for test-cpu, but this CPU lacks") as caught:
        programs.reversed_sum().load(features=wanted)
    lacking = str(caught.value).partition("lacks ")[2].removesuffix(".").split(", ")
    assert set(lacking) == set(wanted) - host_features()
    assert_sums(programs.reversed_sum().load(features=sorted(host_features())))
    source = (link.RUNTIME_SOURCES / "cpu.c").read_text()
    assert [name for name in arm if f'"{name}"' not in source] == []


@pytest.mark.parametrize(
    ("linker", "message"),
    [
        ([sys.executable, "-c", "exit(1)"], "cannot link it"),
        (["no-such-cc"], "Cannot run no-such-cc"),
    ],
    ids=["fails", "missing"],
)
def test_a_compiler_that_fails_is_named(linker, message):
    with pytest.raises(InputError, match=message):
        link.runtime_library(linker)
