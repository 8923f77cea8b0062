"""Fuzzes the expressions of constraints and of knobs' values."""

from harness import evaluate, fuzz

SEEDS = (
    "[1, 2] + list(range(32, 1025, 32))",
    "[2**i * j for i in range(a) for j in b if i != 1]",
    "[x - y for x, y in split(12, 2)] * 2",
    "sorted({len(c), max(b), sum(divisors(36)), pow(a, 3), prod(pow2(1, 8))})",
    "1 < a * b[0] <= 6 and not c[1:] in ('x', None) or a % 2 if a >> 1 else a / 0",
    "[str(p) for p in reversed(permutation(c[:3]))] + [int(sqrt(2.5)), gcd(a, 9) << 3]",
)
fuzz(evaluate, SEEDS)
