"""The machine code of the microkernels' loops, where one spill or division can halve the speed."""

import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

from aiotune.models.backend import targets
from aiotune.models.backend.objects import build_object
from aiotune.models.graph.lowering import lower
from aiotune.models.graph.nodes import Node, Weighted, apply
from aiotune.models.graph.sizes import symbol
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from tests.models.kernels.layer_checks import given, graph_of

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86 code"
)


def loops(path):
    """The instructions of each loop: those from a backward jump's target to the jump."""
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    code = {int(at, 16): text for at, text in re.findall(r"(?m)^ *(\w+):\t(.*)", listing)}
    for end, text in code.items():
        if (jump := re.match(r"j\w+ +(\w+) ", text)) and (start := int(jump[1], 16)) < end:
            yield [text for at, text in code.items() if start <= at <= end]


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize(
    ("cpu", "rows", "vectors"),
    [("icelake-server", 9, 3), ("icelake-server", 14, 2), ("znver4", 9, 3), ("haswell", 6, 2)],
)
def test_a_tile_that_fills_the_registers_neither_spills_nor_divides(cpu, rows, vectors, is_open):
    target, height = targets.resolve(cpu, 1), symbol("m") if is_open else 1500
    weights = Weighted(np.ones((384, 1536), np.float32))
    dense = Node("dense", [given("x", height, 384)], (height, 1536), weights)
    (call,) = lower(graph_of(apply("erf", dense)), target.cpu).calls
    found = LayerAlgorithms(call.layer, target.cpu, sizes=dict.fromkeys(call.sizes, 1500))
    config = {"algorithm": "packed", "rows": rows, "vectors": vectors, "parts": 1, "passes": 1}
    config |= {"prefetch": True} | ({"tiles": 32} if is_open else {"blocks": 6})
    every = loops(build_object(found, config, target.spec).path)
    unrolled = [loop for loop in every if "".join(loop).count("vfmadd") == 4 * rows * vectors]
    loop = min(unrolled, key=len)
    assert not [text for text in loop if re.search(r"^i?div|mm.*\(%rsp|\(%rsp.*mm", text)]
