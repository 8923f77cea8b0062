"""The integer kernels under qemu, with NEON's dot product and without it."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from aiotune.models.backend.library import write_header
from aiotune.models.graph.block_weights import BlockFormat
from aiotune.models.graph.layer import Window
from aiotune.models.graph.nodes import Node, Weighted, apply, cast
from aiotune.models.kernels.int8_instructions import MAX_TERMS
from tests.models.compiling import compile_graph
from tests.models.graph_interpreter import interpret
from tests.models.kernels.layer_checks import given, graph_of
from tests.models.kernels.test_int8 import dense
from tests.models.runtime.test_c_interface import ARM, needs, run


def small_network():
    """Its scales are powers of two, so that no rounding depends on the CPU."""
    rng = np.random.default_rng(0)

    def convolve(x, columns, groups=1):
        weights = rng.integers(-128, 128, (3, 3, x.shape[1] // groups, columns), np.int8)
        detail = Weighted(weights, Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)), groups, 77)
        sums = Node("conv2d", [x], (1, columns, 5, 5), detail, "int32")
        scaled = apply("add", apply("multiply", cast(sums, "float32"), 2.0**-10), 128.0)
        return cast(apply("round", apply("minimum", apply("maximum", scaled, 0), 255)), "uint8")

    def in_blocks(x, bits, has_zeros):
        form = BlockFormat(bits, 32, "float16", "uint8" * has_zeros, int8_activations=True)
        codes = rng.integers(0, 256, (9, 2, form.code_bytes), np.uint8)
        zeros = rng.integers(0, 2**bits, (9, 2)) if has_zeros else None
        weights = form.join(codes, rng.random((9, 2)) / 2**bits, zeros)
        return dense(x, weights, form.options, "float32")

    image = convolve(convolve(convolve(given("image", 1, 3, 5, 5, dtype="uint8"), 10), 10, 10), 6)
    worst = np.tile(np.array([-128, 127], np.int8), (MAX_TERMS, 1))
    longest = dense(given("full", 1, MAX_TERMS, dtype="uint8"), worst)
    rows = given("rows", 2, 50)
    return graph_of(image, longest, in_blocks(rows, 4, True), in_blocks(rows, 8, False))


@needs(ARM, "qemu-aarch64")
@pytest.mark.parametrize(("cpu", "has_dot"), [("cortex-a76", True), ("cortex-a53", False)])
def test_arm_gives_the_same_integers(cpu, has_dot):
    rng = np.random.default_rng(1)
    feed = {
        "image": rng.integers(0, 256, (1, 3, 5, 5), np.uint8),
        "full": np.full((1, MAX_TERMS), 255, np.uint8),
        "rows": rng.standard_normal((2, 50), np.float32),
    }
    compiled = compile_graph(small_network(), target=cpu, linker=[ARM])
    shutil.copy(compiled.path, "model.so")
    write_header(Path("model.h"), compiled.program)
    source = Path(__file__).with_name("run_on_files.c")
    subprocess.run([ARM, "-I.", source, "./model.so", "-o", "program"], check=True)
    root = Path(run(ARM, "-print-file-name=libc.so.6")).resolve().parents[1]
    written = subprocess.check_output(
        ["qemu-aarch64", "-L", root, "-cpu", cpu, "./program"],
        input=b"".join(feed[port.name].tobytes() for port, _ in compiled.program.inputs),
    )
    for wanted in interpret(small_network(), feed):
        got, written = np.frombuffer(written, wanted.dtype, wanted.size), written[wanted.nbytes :]
        np.testing.assert_allclose(got, wanted.ravel(), 0, 1e-4)
    assert ("sdot" in run(ARM.replace("gcc", "objdump"), "-d", "model.so")) == has_dot
