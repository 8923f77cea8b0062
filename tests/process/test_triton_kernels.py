"""Triton's functions reach a process that lacks their file, and compile there as they did."""

import os
from pathlib import Path

import pytest

from aiotune.process import triton_kernels
from aiotune.tasks.fingerprint import digest
from tests.helpers import python, write

triton = pytest.importorskip("triton")
tl = triton.language

HOST = """
    import pathlib, triton, triton.language as tl
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.language import constexpr, sum
    from aiotune.process.payload import Payload

    STEP, WIDTH = tl.constexpr(2), tl.constexpr(32)

    @triton.constexpr_function
    def stepped(size):
        return size * STEP

    @triton.jit(noinline=False)
    def halved(x, TIMES: constexpr):
        if TIMES > 0:
            x = halved(x / 2, TIMES - 1)
        return x

    @triton.jit(do_not_specialize=["x"], repr=lambda _: "named")
    def total(x, N: constexpr = WIDTH):
        tl.store(x, halved(sum(tl.load(x + tl.arange(0, stepped(N)))), 2))

    @gluon.jit
    def clear(x, N: gl.constexpr):
        gl.store(x + gl.arange(0, N, gl.BlockedLayout([1], [32], [4], [0])), 0.0)

    pathlib.Path("kernels").write_bytes(Payload.of([total, clear], "Kernels").pickled)
    print(total.cache_key, clear.cache_key, "named", ["x"], "clear", [])
"""
FAR_AWAY = """
    import pickle, triton
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource

    kernels = pickle.load(open("kernels", "rb"))
    print(*(kernel.cache_key for kernel in kernels), end="")
    for kernel, kind in zip(kernels, (triton.compiler.ASTSource, GluonASTSource)):
        source = kind(kernel, {"x": "*fp32", "N": "constexpr"}, {"N": 64})
        built = triton.compile(source, GPUTarget("cuda", 90, 32))
        assert ".target sm_90a" in built.asm["ptx"]
        print("", built.name, kernel.do_not_specialize, end="")
    print()
"""


def test_every_kind_of_function_travels_and_keeps_its_cache_key():
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": "cache"}
    sent = python(write("host.py", HOST), env=environment)
    assert sent.returncode == 0, sent.stderr
    write("host.py", "import os\n" * 20 + "def total(): pass\n" * 20)
    received = python(write("far_away.py", FAR_AWAY), env=environment)
    assert received.stdout == sent.stdout, received.stderr
    assert Path("cache").is_dir()


ELEMENT = tl.float32


@triton.jit
def store(x, value: ELEMENT):
    tl.store(x, value)


def test_a_fingerprint_counts_what_an_annotation_names_and_not_what_was_compiled(monkeypatch):
    before = digest(store)
    monkeypatch.setattr(store, "hash", "compiled", raising=False)
    assert digest(store) == before
    monkeypatch.setitem(globals(), "ELEMENT", tl.float16)
    assert digest(store) != before


def test_of_the_assemblers_errors_only_a_lack_of_resources_refuses_a_config():
    error = triton.runtime.errors.PTXASError
    log = "`ptxas` stderr:\nptxas fatal : (C7602) Insufficient registers (24) to compile\nRepro"
    assert "(C7602) Insufficient registers" in triton_kernels.refusal(error(log))
    assert triton_kernels.refusal(error("ptxas fatal : Unresolved extern function")) is None
