"""A kernel that moves over from `triton.autotune`, run by Triton's interpreter."""

import importlib.util

import pytest

from tests.helpers import python, write

PROGRAM = """
    import os
    os.environ["TRITON_INTERPRET"] = "1"
    import torch, triton, triton.language as tl
    import aiotune as at

    configs = [triton.Config({"BLOCK": block}, num_warps=2) for block in (32, 512, 1024)]

    @at.autotune(configs, key=["n"], records="records", strategy="grid", confirm=False)
    @triton.jit
    def add(x, y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = (at < n) & (BLOCK < 1024)
        tl.store(y + at, tl.load(x + at, mask=inside) + tl.load(y + at, mask=inside), mask=inside)

    x, y = torch.rand(500), torch.ones(500)
    add[lambda meta: (triton.cdiv(500, meta["BLOCK"]),)](x, y, n=500)
    print(torch.equal(y, x + 1), at.Best.load("records").get("add", {"n": 500})["BLOCK"])
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="it needs Triton")
def test_a_kernel_is_launched_on_a_grid():
    done = python(write("program.py", PROGRAM))
    assert done.stdout == "True 512\n", done.stderr
