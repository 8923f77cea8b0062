"""Kernel objects, and their cache."""

import os
import platform
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiotune.models.backend import llvm, object_cache, targets
from aiotune.models.backend.objects import build_object, build_objects
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.strides import Strided
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The symbols that LLVM has been given."""
    symbols, compile_ir = [], llvm.compile_ir

    def counted(ir, symbol, spec):
        symbols.append(symbol)
        return compile_ir(ir, symbol, spec)

    monkeypatch.setattr(llvm, "compile_ir", counted)
    return symbols


def dense(target, rows=4):
    inputs, output = (Strided.packed((rows, 8)),), Strided.packed((rows, 32))
    algorithms = LayerAlgorithms(
        Layer("dense", (rows, 32), inputs, output, weights=(8, 32)), target.cpu
    )
    return algorithms, algorithms.default()


def test_an_object_is_built_once_for_its_code_and_target(compiled, cache):
    target, other = targets.resolve(None, 1), targets.resolve("cortex-a53", 1)
    first = build_object(*dense(target), target.spec)
    jobs = [dense(target, rows) for rows in (2, 4, 3, 2)]
    two, four, three, two_again = build_objects(jobs, target.spec)
    assert (four, two_again) == (first, two)
    assert three == build_object(*dense(target, 3), target.spec)
    assert first.path.is_relative_to(cache)
    assert build_object(*dense(other), other.spec) != first
    assert len(compiled) == len(set(compiled)) == 4


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda entry: entry[:-40], lambda entry: b"?" + entry[1:]]
)
def test_a_damaged_entry_is_built_again(compiled, damage):
    target = targets.resolve(None, 1)
    kernel = build_object(*dense(target), target.spec)
    entry = kernel.path.read_bytes()
    kernel.path.write_bytes(damage(entry))
    assert build_object(*dense(target), target.spec).path.read_bytes() == entry
    assert len(compiled) == 2


def test_the_temporary_folder_serves_when_the_cache_cannot_be_written(cache, temporary_folder):
    cache.write_text("a file, which stops even root")
    path = object_cache.store("key00", b"code")
    assert path.is_relative_to(temporary_folder)
    assert object_cache.find("key00") == path


def test_the_least_recently_used_entries_go_but_none_that_may_be_in_use(monkeypatch):
    monkeypatch.setattr(object_cache, "MAX_BYTES", 256 * 2500)  # Two entries in each shard.
    for age, key in enumerate(["a00", "b00"]):
        long_ago = time.time() - 2 * object_cache.IN_USE_SECONDS - age
        os.utime(object_cache.store(key, bytes(1000)), (long_ago, long_ago))
    assert object_cache.find("b00")
    object_cache.store("c00", bytes(1000))
    shard = object_cache.store("d00", bytes(1000)).parent
    assert sorted(path.stem for path in shard.iterdir()) == ["b00", "c00", "d00"]


def test_readers_never_see_a_part_of_an_entry():
    def store_and_find(_):
        object_cache.store("key00", bytes(100_000))
        return object_cache.find("key00")

    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(store_and_find, range(100)))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86 code"
)
@pytest.mark.parametrize(
    ("given", "register"),
    [("icelake-server", "zmm"), ("llvm -mcpu=icelake-server -mattr=-avx512f", "ymm")],
)
def test_products_use_the_widest_vectors_even_where_llvm_prefers_narrower(given, register):
    target = targets.resolve(given, 1)
    kernel = build_object(*dense(target), target.spec)
    listing = subprocess.check_output(["objdump", "-d", kernel.path], text=True)
    products = [line for line in listing.splitlines() if "vfmadd" in line]
    assert products and all(register in line for line in products)
