"""A matmul that has moved from `triton.autotune`. Needs PyTorch, Triton and a GPU.

python examples/triton_matmul.py

Without a GPU, TRITON_INTERPRET=1 checks the answers of a small one.
"""

import itertools

import torch
import triton
import triton.language as tl

import aiotune as at

configs = [
    triton.Config({"BM": rows, "BN": columns, "BK": depth}, num_warps=warps, num_stages=stages)
    for rows, columns, depth, warps, stages in itertools.product(
        (64, 128), (64, 128, 256), (32, 64), (4, 8), (3, 4)
    )
]


@triton.jit
def matmul_kernel(c, a, b, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # Eight rows of tiles go column by column, so that the L2 cache holds what neighbours share.
    group, place = tl.program_id(0) // (8 * tl.cdiv(N, BN)), tl.program_id(0) % (8 * tl.cdiv(N, BN))
    height = min(tl.cdiv(M, BM) - 8 * group, 8)
    rows = (8 * group + place % height) * BM + tl.arange(0, BM)[:, None]
    columns = place // height * BN + tl.arange(0, BN)[None, :]
    sums = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        ks = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K), 0.0)
        right = tl.load(b + ks[:, None] * N + columns, (ks[:, None] < K) & (columns < N), 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * N + columns, sums, (rows < M) & (columns < N))


def matmul(kernel, a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    kernel[lambda meta: (triton.cdiv(m, meta["BM"]) * triton.cdiv(n, meta["BN"]),)](
        c, a, b, m, n, k
    )
    return c


if __name__ == "__main__":
    tuned = at.autotune(configs, key=["M", "N", "K"], records="tuning")(matmul_kernel)
    size, device = (64, "cpu") if triton.knobs.runtime.interpret else (2048, "cuda")
    a, b = torch.randn(2, size, size, device=device, dtype=torch.float16)
    torch.testing.assert_close(matmul(tuned, a, b), a @ b, rtol=1e-2, atol=0.1)
    print(at.Best.load("tuning").get("matmul_kernel", {"M": size, "N": size, "K": size}))
