"""A user's script with kernels in the style of Triton's tutorials. It prints what happened as JSON.

Its argument is PyTorch's device: `cpu`, with TRITON_INTERPRET=1, or `cuda`.
"""

import json
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.language import constexpr, sum  # Only annotations name the first.

import aiotune as at
from aiotune.core.trial import Failure
from aiotune.records import log

DEVICE = sys.argv[1]
QUICK = {"confirm": False, "workers": 2, "run_timeout": 60}


@triton.constexpr_function
def doubled(size):
    return 2 * size


@triton.jit
def add_kernel(out, x, y, n, HALF: constexpr, SKIPS: constexpr):
    offsets = tl.program_id(0) * doubled(HALF) + tl.arange(0, doubled(HALF))
    inside = offsets < n - SKIPS
    tl.store(out + offsets, tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)


def add(x, y, half, skips):
    out = torch.empty_like(x)
    add_kernel[(triton.cdiv(len(x), 2 * half),)](out, x, y, len(x), half, skips)
    return out


@triton.jit
def softmax_kernel(out, x, width, BLOCK: tl.constexpr):
    offsets, inside = tl.program_id(0) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    row = tl.load(x + offsets, inside, -float("inf"))
    powers = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + offsets, powers / sum(powers, axis=0), inside)


def softmax(x, block):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](out, x, x.shape[1], block)
    return out


@triton.jit
def without_low_bits(tile, BITS: tl.constexpr):
    """With 13, this is what tensor cores do to float32. The interpreter would not."""
    return (tile.to(tl.int32, bitcast=True) >> BITS << BITS).to(tl.float32, bitcast=True)


@triton.jit
def default_dot_kernel(c, a, b, BITS: tl.constexpr):
    at_ = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(c + at_, tl.dot(without_low_bits(tl.load(a + at_), BITS), tl.load(b + at_)))


@triton.jit
def exact_dot_kernel(c, a, b, BITS: tl.constexpr):
    at_ = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    left = without_low_bits(tl.load(a + at_), BITS)
    tl.store(c + at_, tl.dot(left, tl.load(b + at_), input_precision="ieee"))


def dot_with(kernel):
    def dot(a, b, bits):
        kernel[(1,)](c := torch.empty_like(a), a, b, bits)
        return c

    return dot


def tiles(m, k, **more):
    return triton.Config({"TILE": m, "DEPTH": k, "SUMS": tl.float32, **more}, 2, num_stages=2)


def without_deep_tiles(configs, named_args, **keywords):
    return [config for config in configs if config.kwargs["DEPTH"] <= named_args["K"]]


@at.autotune(
    configs=[
        *(tiles(2048 << n, 16) for n in range(4)),
        *(tiles(16, 16), tiles(32, 32), tiles(32, 16, SKIPS=True), tiles(32, 64)),
    ],
    key=["M", "N", "K", "EVEN"],
    prune_configs_by={"early_config_prune": without_deep_tiles},
    records="records",
    **QUICK,
)
@triton.heuristics({"EVEN": lambda args: args["K"] % args["DEPTH"] == 0})
@triton.jit
def matmul(
    c,
    a,
    b,
    M,
    N,
    K,
    TILE: constexpr,
    DEPTH: constexpr,
    SUMS: constexpr,
    EVEN: constexpr,
    SKIPS: constexpr = False,
):
    tl.static_assert(TILE <= 256, "the tile is too large")
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), SUMS)
    for start in range(DEPTH if SKIPS else 0, K, DEPTH):
        ks = start + tl.arange(0, DEPTH)
        inside = ks >= 0 if EVEN else ks < K
        left = tl.load(a + rows * K + ks[None, :], (rows < M) & inside[None, :], 0.0)
        right = tl.load(b + ks[:, None] * N + columns, (columns < N) & inside[:, None], 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * N + columns, sums, (rows < M) & (columns < N))


def clear_bias_gradient(named_args):
    named_args["db"].zero_()


@triton.heuristics({"WIDTH": lambda args: triton.next_power_of_2(args["N"])})
@at.autotune(
    [triton.Config({"ROWS": rows}, pre_hook=clear_bias_gradient) for rows in (1, 4)],
    key=["M", "WIDTH"],
    restore_value=["dy"],
    reset_to_zero=["dw"],
    records="records",
    **QUICK,
)
@triton.jit
def layer_norm_backward(dy, dw, db, x, w, M, N, WIDTH: constexpr, ROWS: constexpr):
    """Overwrites `dy` with the input's gradient, and adds to `dw` and `db` atomically."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)
    offsets, inside = rows * N + columns[None, :], (rows < M) & (columns[None, :] < N)
    values, gradient = tl.load(x + offsets, inside, 0.0), tl.load(dy + offsets, inside, 0.0)
    centred = tl.where(inside, values - sum(values, 1)[:, None] / N, 0.0)
    scale = tl.rsqrt(sum(centred * centred, 1)[:, None] / N + 1e-5)
    normal, scaled = centred * scale, gradient * tl.load(w + columns, columns < N, 0.0)[None, :]
    means = normal * sum(normal * scaled, 1)[:, None] / N + sum(scaled, 1)[:, None] / N
    tl.store(dy + offsets, (scaled - means) * scale, inside)
    tl.atomic_add(dw + columns, sum(gradient * normal, 0), columns < N)
    tl.atomic_add(db + columns, sum(gradient, 0), columns < N)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def error(got, expected):
    return float((got - expected).abs().max() / expected.abs().max())


def tune_functions():
    def cost(half):
        return half + float(add(torch.ones(9, device=DEVICE), randn(9) * 0, half, 0).sum())

    square = {"args": lambda rng: (randn(32, 32), randn(32, 32)), "reference": torch.matmul}
    tasks = [
        at.Function(
            add, {"half": [32], "skips": [0, 1]}, args=(randn(99), randn(99)), reference=torch.add
        ),
        at.Function(
            softmax, {"block": [32]}, args=(randn(3, 20),), reference=lambda x: x.softmax(1)
        ),
        at.Function(dot_with(default_dot_kernel), {"bits": [13]}, name="tf32", **square),
        at.Function(dot_with(exact_dot_kernel), {"bits": [0]}, name="ieee", **square),
        at.Objective(cost, {"half": [8]}),
    ]
    events = []
    options = QUICK | {"workers": 1, "on_event": events.append}
    result = at.tune_sync(tasks, strategy="grid", records="records", **options)
    notices = [event.message for event in events if isinstance(event, at.Notice)]
    wrong = [{"block": 16}, {"bits": 20}, {"bits": 13}]
    refused = {t.name: check_here(t, config) for t, config in zip(tasks[1:4], wrong, strict=True)}
    return {"notices": notices, "objective": result["cost"].cost, "checked_here": refused}


def check_here(task, config):
    """A config's status. In a run, each wrong answer would cost a worker that imports PyTorch."""
    harness = task.plan().harness.load()
    harness.open()
    try:
        harness.verify(harness.load(config, None))
    except Failure as failure:
        return failure.status
    return "ok"


def launch_matmul():
    a, b = randn(40, 48), randn(48, 24)
    c = torch.empty(40, 24, device=DEVICE)

    def grid(meta):
        return triton.cdiv(40, meta["TILE"]), triton.cdiv(24, meta["TILE"])

    matmul[grid](c, a, b, 40, 24, 48)
    return error(c, a @ b)


def launch_layer_norm():
    x, w, b, dy = (randn(*shape) for shape in [(10, 24), (24,), (24,), (10, 24)])
    leaves = [tensor.clone().requires_grad_() for tensor in (x, w, b)]
    torch.nn.functional.layer_norm(leaves[0], (24,), *leaves[1:]).backward(dy)
    expected, (dw, db), errors = [leaf.grad for leaf in leaves], (randn(24), randn(24)), []
    for launches in (1, 2):
        dx = dy.clone()
        layer_norm_backward[lambda meta: (triton.cdiv(10, meta["ROWS"]),)](
            dx, dw, db, x, w, 10, N=24
        )
        errors += map(error, (dx, dw / launches, db), expected)
    return errors


torch.manual_seed(0)
outcome = tune_functions() | {"matmul": launch_matmul(), "layer_norm": launch_layer_norm()}
records = [record for record in log.read(Path("records"), sys.exit) if record.kind == "trial"]
outcome["trials"] = [
    [record.task_key.name, record.trial.config, record.trial.status] for record in records
]
outcome["devices"] = {record.task_key.name: record.task_key.device for record in records}
print(json.dumps(outcome))
