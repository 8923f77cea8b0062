"""Builds programs by hand from kernels.c, so that the runtime is tested without the compiler."""

import functools
import hashlib
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import pytest

from aiotune import models
from aiotune.models.backend import object_cache
from aiotune.models.backend.library import LayerDispatch, Variant, write_library
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.program import Buffer, FallbackCall, LayerCall, Piece, Port, Program
from aiotune.models.graph.sizes import product, symbol
from aiotune.models.graph.strides import Strided
from aiotune.models.types import Cpu, Target
from tests.helpers import python, write

N, M = symbol("n"), symbol("m")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses what only Linux has")


@dataclass(frozen=True)
class Kernel:
    symbol: str
    path: Path


@functools.cache
def _object(compiler):
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("kernels.c"), Path(folder, "kernels.o")
        subprocess.run([compiler, "-O1", "-fPIC", "-c", source, "-o", built], check=True)
        return built.read_bytes()


def kernel(name, compiler="cc"):
    key = hashlib.sha256(_object(compiler)).hexdigest()
    return Kernel(name, object_cache.find(key) or object_cache.store(key, _object(compiler)))


def layer_of(name):
    layout = Strided.packed([symbol("s0")])
    return Layer("rows", layout.shape, (), layout, options=(("kernel", name),))


@dataclass
class Builder:
    program: Program = field(default_factory=lambda: Program([], [], []))

    def input(self, name, *shape, dtype="float32"):
        buffer = Buffer(dtype, product(shape))
        self.program.inputs.append((Port(name, dtype, shape), buffer))
        return buffer

    def constant(self, array):
        return Buffer(array.dtype.name, array.size, array)

    def call(self, kernel_name, *reads, sizes=None, dtype="float32", name=""):
        """The first of `sizes` is that of the output."""
        sizes = sizes or [reads[0].elements]
        output = Buffer(dtype, sizes[0])
        named = {f"s{index}": size for index, size in enumerate(sizes)}
        shown = Strided.packed(sizes[:1], dtype=dtype)
        call = LayerCall(layer_of(kernel_name), named, [*reads, output], name, shown)
        self.program.calls.append(call)
        return output

    def output(self, name, buffer, shape=None):
        shape = (buffer.elements,) if shape is None else shape
        self.program.outputs.append((Port(name, buffer.dtype, shape), buffer))
        return self

    def write(self, path="m.so", *, threads=1, features=(), compiler="cc", variants=(), **options):
        layers = [call.layer for call in self.program.calls if isinstance(call, LayerCall)]
        names = {layer.digest: dict(layer.options)["kernel"] for layer in layers}
        chosen = {
            key: LayerDispatch([Variant(kernel(n, compiler), (), n, {})])
            for key, n in names.items()
        }
        spec = {"kind": "llvm"} | ({"mtriple": compiler[:-4]} if "-" in compiler else {})
        target = Target(spec, "test-cpu", threads, None, cpu=Cpu(4, 16, threads, 1, 1, features))
        arguments = options.pop("algorithms", {}), target, [compiler], options.pop("metadata", {})
        write_library(Path(path), self.program, chosen | dict(variants), *arguments, **options)
        return Path(path).absolute()

    def load(self, *arguments, **options):
        return models.load(self.write(*arguments, **options))


def reversed_sum():
    """y = (a + b)[::-1] + a"""
    builder = Builder()
    a, b = builder.input("a", N), builder.input("b", N)
    total = builder.call("add", a, b, name="total")
    backwards = builder.call("reverse", total, name="backwards")
    return builder.output("y", builder.call("add", backwards, a))


def look_up(table):
    builder = Builder()
    ids = builder.input("ids", N, dtype="int64")
    found = builder.call("look_up", ids, builder.constant(table), sizes=[N, table.size], name="row")
    return builder.output("y", found)


def floats(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def assert_sums(model, count=1000, seed=0):
    a, b = floats(count, seed), floats(count, seed + 1)
    np.testing.assert_array_equal(model(a=a, b=b)[0], (a + b)[::-1] + a)


def piece(text, nodes, outputs, **weights):
    """A graph in ONNX's text, whose `weights` are external."""
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> piece {text}')
    for name, array in weights.items():
        tensor = onnx.numpy_helper.from_array(array, name)
        onnx.external_data_helper.set_external_data(tensor, "weights")
        tensor.ClearField("raw_data")
        model.graph.initializer.append(tensor)
    inputs = [value.name for value in model.graph.input]
    return Piece(model.SerializeToString(), weights, inputs, outputs, nodes)


def with_piece(table):
    """y = 2 * table[ids], where ONNX Runtime looks the values up."""
    builder = Builder()
    ids, found = builder.input("ids", N, dtype="int64"), Buffer("float32", N)
    text = "(int64[n] i) => (float[n] rows) { rows = Gather(table, i) }"
    gather = piece(text, ["Gather /g"], [Port("rows", "float32", (N,))], table=table)
    builder.program.calls.append(FallbackCall(gather, [(ids, (N,))], [found]))
    return builder.output("y", builder.call("add", found, found))


def in_new_process(code, *arguments):
    """Run a script that has `models`, `np`, `os` and `sys`, and give what it prints."""
    imports = "import os, sys\nimport numpy as np\nfrom aiotune import models\n"
    done = python(write("script.py", imports + textwrap.dedent(code)), *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def resident_bytes():
    return psutil.Process().memory_info().rss
