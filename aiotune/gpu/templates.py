"""Each template's knobs, constraints, launch and default, as expressions over knobs and entries.

`kernels/` has the sources. Their `THREADS` and `SHARED_FLOATS` must agree with the launches here.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiotune.core.jsonvalue import Config
from aiotune.space.expression import Expression
from aiotune.tasks.workloads import Workload

Knobs = Mapping[str, Sequence[int]]

# Split-K pays only where there are too few tiles to fill a GPU, and these are enough for that.
WORKSPACE_FLOATS, COUNTERS = 1 << 22, 1024

# A device with less has its larger configs refused as invalid. NVIDIA's OpenCL has 48 KB.
_MAX_SHARED_BYTES = {"cuda": 128 << 10, "opencl": 48 << 10}
# The default wants two blocks for each multiprocessor of a large GPU, and a split worth its sum.
_ENOUGH_BLOCKS, _MIN_STEPS = 256, 4
_COMMON_KNOBS = {
    "VEC_B": [1, 2, 4],
    "SPLIT_K": [1, 2, 4, 8, 16, 32, 64],
    "GROUP_M": [1, 8],
    "BLOCKS_PER_SM": [1, 2, 3, 4, 8],
}
_ON_OPENCL = {"BLOCKS_PER_SM": 1, "ASYNC": 0}  # It has neither launch bounds nor cp.async.
_parsed = functools.lru_cache(maxsize=256)(Expression)


@dataclass(frozen=True)
class Products:
    """A kernel computes `groups` products, of `rows` by `depth` and `depth` by `columns`."""

    rows: str
    columns: str
    depth: str
    groups: str
    contiguous: str
    """How many adjacent values of the depth are adjacent in memory."""
    outputs: str

    @property
    def tiles(self) -> str:
        return _without_ones(f"{self.groups} * ceil({self.rows} / BM) * ceil({self.columns} / BN)")


@dataclass(frozen=True, kw_only=True)
class KernelTemplate:
    source: str
    products: Products
    own_knobs: Knobs
    own_constraints: Sequence[str]
    threads: str
    shared_floats: str
    registers: str
    """An estimate of what a thread needs. For sm_90, configs within it seldom spill."""
    presets: Sequence[Config]
    """Good configs, from the largest tile down. The last must be valid for every shape."""

    @property
    def blocks(self) -> str:
        return f"{self.products.tiles} * SPLIT_K"

    def knobs(self, api: str) -> Knobs:
        no_launch_bounds = {"BLOCKS_PER_SM": [1]} if api == "opencl" else {}
        return {**self.own_knobs, **_COMMON_KNOBS, **no_launch_bounds}

    def constraints(self, api: str) -> list[str]:
        # A multiprocessor deals its warps to four register files, each of 512 for every lane.
        available = f"min(255, 512 // ceil({self.threads} * BLOCKS_PER_SM / 128) // 8 * 8)"
        return [
            *self.own_constraints,
            "UNROLL <= BK",
            # Fewer threads would have all the registers that one block has.
            f"BLOCKS_PER_SM == 1 or 256 < {self.threads} * BLOCKS_PER_SM <= 1024",
            f"{self.registers} <= {available}",
            f"4 * {self.shared_floats} <= {_MAX_SHARED_BYTES[api]}",
            f"{self.products.columns} % VEC_B == 0",
            *self._split_constraints,
        ]

    @property
    def _split_constraints(self) -> list[str]:
        products = self.products
        workspace = workspace_floats(products.outputs)
        return [
            f"SPLIT_K == 1 or SPLIT_K * BK <= {products.depth}",
            f"SPLIT_K == 1 or {products.tiles} <= {COUNTERS}",
            f"SPLIT_K == 1 or {self.blocks} * {self.threads} * TM * TN <= {workspace}",
        ]

    def default(self, api: str, knobs: Knobs, workload: Workload) -> Config | None:
        """The nearest that `knobs` have to the best preset, if that is valid."""
        preset = self._best_preset(api, workload)
        config = {
            knob: min((abs(value - preset[knob]), value) for value in values)[1]
            for knob, values in knobs.items()
        }
        is_valid = all(_parsed(rule)(workload | config) for rule in self.constraints(api))
        return config if is_valid else None

    def _best_preset(self, api: str, workload: Workload) -> Config:
        """The first preset that fills a GPU, with the widest vectors that the shape allows."""

        def value(expression: str, config: Config) -> int:
            return int(_parsed(expression)(workload | config))

        products, constraints = self.products, self.constraints(api)
        worth_splitting = f"SPLIT_K * BK * {_MIN_STEPS} <= {products.depth}"
        fills_tile = f"4 * {products.rows} >= 3 * BM and {products.columns} >= BN"
        for preset in self.presets:
            config = {**preset, "SPLIT_K": 1, "GROUP_M": 8}
            if api == "opencl":
                config |= {knob: plain for knob, plain in _ON_OPENCL.items() if knob in config}
                config["STAGES"] = min(config["STAGES"], 2)
            for knob, length in (("VEC_A", products.contiguous), ("VEC_B", products.columns)):
                if knob in config:
                    config[knob] = value(f"gcd({length}, {knob})", config)
            for splits in (2, 4, 8, 16):
                split, rules = config | {"SPLIT_K": splits}, self._split_constraints
                is_too_few = value(self.blocks, config) < _ENOUGH_BLOCKS
                if is_too_few and all(value(rule, split) for rule in (worth_splitting, *rules)):
                    config = split
            wanted = fills_tile, f"2 * {self.blocks} >= {_ENOUGH_BLOCKS}", *constraints
            if all(value(rule, config) for rule in wanted):
                break
        return config


def workspace_floats(outputs: str) -> str:
    """While tuning, a small output gets a smaller workspace, since each check copies it."""
    return f"min({WORKSPACE_FLOATS}, 256 * {outputs} + 2**16, 2 * {outputs} + 2**21)"


def matmul() -> KernelTemplate:
    return _gemm(Products("m", "n", "k", "1", "k", "m * n"), is_convolution=False)


def conv2d(terms: Mapping[str, str]) -> KernelTemplate:
    """`terms` are the expressions for the sizes of a `Convolution`."""
    return _gemm(_convolution(terms, "{batch} * {rows} * {columns}"), is_convolution=True)


def winograd(terms: Mapping[str, str]) -> KernelTemplate:
    tiles = "{batch} * ceil({rows} / TILE) * ceil({columns} / TILE)"
    points = "(TILE + 2) ** 2"
    threads = f"({points} * (BM // TM) * (BN // TN))"
    patches = f"ceil(BM * BK / {threads}) * ({points} + 2)"
    filters = f"ceil(BN * BK / VEC_B / {threads}) * (9 * VEC_B + 1)"
    point_floats = "(BK * (BM + max(4, 32 // BK) + BN) + 16)"
    preset = {"TILE": 2, "STAGES": 1, "BK": 8, "UNROLL": 8, "VEC_B": 2}
    return KernelTemplate(
        source=_source("winograd.h"),
        products=_convolution(terms, tiles, taps="1"),
        own_knobs={
            "TILE": [2, 4],
            "BM": [16, 32, 64],
            "BN": [16, 32, 64, 128],
            "BK": [4, 8, 16],
            "TM": [4, 8, 16],
            "TN": [4, 8, 16],
            "STAGES": [1, 2],
            "UNROLL": [1, 2, 4, 8, 16],
        },
        own_constraints=["2 <= BM // TM <= BK", "BN // TN >= 2", f"{threads} <= 640"],
        threads=threads,
        shared_floats=f"(STAGES * {points} * {point_floats} + 2 * BM)",
        registers=f"TM * TN + TM + TN + {patches} + {filters} + 30",
        presets=[
            preset | {"BM": 32, "BN": 64, "TM": 8, "TN": 16, "BLOCKS_PER_SM": 1},
            preset | {"BM": 16, "BN": 32, "TM": 4, "TN": 8, "BLOCKS_PER_SM": 2, "VEC_B": 1},
        ],
    )


def _gemm(products: Products, *, is_convolution: bool) -> KernelTemplate:
    threads = "(BM // TM * (BN // TN))"
    a_passes = f"ceil(BM * BK / VEC_A / {threads})"
    b_passes = f"ceil(BN * BK / VEC_B / {threads})"
    staged = f"(1 - ASYNC) * ({a_passes} * VEC_A + {b_passes} * VEC_B)"
    addresses = f"3 * {a_passes} + 21" if is_convolution else f"{a_passes} + 18"
    a_floats = "(BK * (BM + 4) + 32 if A_STEP == 1 else BM * (BK + 4))"
    preset = {"STAGES": 3, "ASYNC": 1, "A_STEP": 4, "VEC_A": 4, "VEC_B": 4}
    columns = "BM", "BN", "BK", "TM", "TN", "LANES_M", "UNROLL", "BLOCKS_PER_SM"
    rows = (128, 128, 8, 8, 16, 8, 8, 1), (64, 64, 16, 8, 4, 4, 16, 3), (16, 64, 16, 2, 4, 4, 16, 4)
    return KernelTemplate(
        source=("#define CONVOLUTION\n" if is_convolution else "") + _source("gemm.h"),
        products=products,
        own_knobs={
            "BM": [8, 16, 32, 64, 128, 256],
            "BN": [16, 32, 64, 128, 256],
            "BK": [8, 16, 32],
            "TM": [1, 2, 4, 8, 16],
            "TN": [4, 8, 16],
            "LANES_M": [2, 4, 8],
            "STAGES": [1, 2, 3, 4],
            "ASYNC": [0, 1],
            "A_STEP": [1, 2, 4],
            "UNROLL": [2, 4, 8, 16, 32],
            "VEC_A": [1, 2, 4],
        },
        own_constraints=[
            "BM >= TM * LANES_M",
            "BN * LANES_M >= TN * 32",
            f"64 <= {threads} <= 512",
            # A pass of the block's threads covers whole rows of B, and eight rows of A.
            f"{threads} * VEC_B >= BN",
            f"{threads} * VEC_A >= 8 * BK",
            f"{a_passes} + {b_passes} <= 16",
            "STAGES >= 2 if ASYNC else STAGES <= 2",
            "not ASYNC or A_STEP > 1 or VEC_A == 1",  # cp.async cannot transpose a vector.
            "UNROLL >= A_STEP",
            # Narrow tiles reuse little, and a longer loop would outgrow the instruction cache.
            "TN <= 4 * TM",
            "TM * TN * UNROLL <= 2048",
            f"{products.contiguous} % VEC_A == 0",
        ],
        threads=threads,
        shared_floats=f"STAGES * ({a_floats} + BK * BN)",
        registers=f"TM * TN + TM * (A_STEP + 1) + 2 * TN + {staged} + {addresses}",
        presets=[preset | dict(zip(columns, row, strict=True)) for row in rows],
    )


def _convolution(
    terms: Mapping[str, str], rows: str, taps: str = "{size_y} * {size_x}"
) -> Products:
    """`rows` and `taps` may name the `terms`, and the output's `rows` and `columns`."""

    def side(length: str, axis: str) -> str:
        keys = "size", "stride", "padding", "dilation"
        size, stride, padding, dilation = (terms[f"{key}_{axis}"] for key in keys)
        return f"(({length} + 2 * {padding} - {dilation} * ({size} - 1) - 1) // {stride} + 1)"

    names = {**terms, "rows": side("height", "y"), "columns": side("width", "x")}
    inputs = "({channels} // {groups})"
    parts = rows, "({filters} // {groups})", f"{taps} * {inputs}", "{groups}", inputs
    outputs = "{batch} * {rows} * {columns} * {filters}"
    return Products(*(_without_ones(part.format_map(names)) for part in (*parts, outputs)))


def _without_ones(expression: str) -> str:
    """Users read these expressions, in which each entry that they left out may be a factor of 1."""
    return re.sub(r"\b1 \* ", "", re.sub(r" // 1\b", "", expression))


def _source(name: str) -> str:
    folder = Path(__file__).with_name("kernels")
    return "".join((folder / file).read_text("utf-8") for file in ("common.h", name))
