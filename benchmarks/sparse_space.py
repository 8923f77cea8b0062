"""How soon sparse spaces of 1e15 points give 100 distinct configs, and empty ones their verdict.

python benchmarks/sparse_space.py [--seeds N]

Each share of valid points is counted exactly, by a formula of the space's own. Rejection sampling
would take hours on most, so its time is 100 / share tries at its measured rate. Times are CPU time.
"""

import argparse
import itertools
import math
import time
from collections import Counter
from random import Random

from common import print_machine, spread

import aiotune as at
from aiotune.search.knob_space import KnobSpace
from aiotune.search.strategies.random_grid import shuffled
from aiotune.space.space import require_satisfiable

WANTED = 100
REJECTION_TRIES = 50_000
HOST_SECONDS = 1.0
THOUSAND, WIDE, BILLION = range(1, 1001), range(1, 100_001), range(10**9)


def alike(names, values):
    return dict.fromkeys(names, values)


def count_products(n, parts, most):
    ways = Counter({n: 1})
    for _ in range(parts):
        before, ways = ways, Counter()
        for left, count in before.items():
            ways.update({left // factor: count for factor in at.divisors(left) if factor <= most})
    return ways[1]


def count_under(limit):
    return sum(limit // (x * y) for x in range(1, limit + 1) for y in range(1, limit // x + 1))


def count_chains(most):
    return sum(most // tile for vec in range(1, most + 1) for tile in range(vec, most + 1, vec))


def sparse_spaces():
    """Each has a name, knobs, constraints and its count of valid points."""
    five, three = alike("abcde", THOUSAND), alike("abc", WIDE)
    products = count_products(720720, 5, 1000)
    yield "product", five, "a * b * c * d * e == 720720", products
    yield "product, a function", five, lambda **c: math.prod(c.values()) == 720720, products
    yield "sum", five, "a + b + c + d + e == 400", math.comb(399, 4)
    yield "resource bound", three, "a * b * c * 4 <= 49152", count_under(49152 // 4)
    yield "divisibility", three, "a % b == 0 and b % c == 0", count_chains(len(WIDE))
    yield "ordering", alike("abcdefghij", range(32)), "a<b<c<d<e<f<g<h<i<j", math.comb(32, 10)
    yield (
        "all different, a function",
        alike("abcdefghijklmnop", range(16)),
        lambda **c: len(set(c.values())) == len(c),
        math.factorial(16),
    )
    yield (
        "implications",
        five | {"mode": ["product", "sum"]},
        ["mode != 'product' or a*b*c*d*e == 720720", "mode != 'sum' or a+b+c+d+e == 40"],
        products + math.comb(39, 4),
    )
    yield (
        "permutation",
        {"p": at.permutation(range(18))},
        "p[:3] == [5, 0, 9] and p[3] < p[4] < p[5] < p[6] < p[7] < p[8]",
        math.factorial(15) // math.factorial(6),
    )


EMPTY = {
    "a prime product": (alike("ab", range(2, 1001)), "a * b == 1000003"),
    "a negative sum": (alike("ab", BILLION), "a + b < 0"),
    "a cycle": (alike("abc", BILLION), ["a < b", "c > 5", "b < a", "c < a"]),
    "parity": (alike("abc", BILLION), ["(a+b) % 2 == 0", "(b+c) % 2 == 0", "(a+c) % 2 == 1"]),
    "an opaque function": (alike("ab", BILLION), ["a < b", lambda a, b: str(a + b) == "x"]),
}


def seconds_to_sample(knobs, where, seed):
    start = time.process_time()
    space = at.Space(knobs, where)
    search = KnobSpace(space)
    points = set(itertools.islice(shuffled(search, Random(seed)), WANTED))
    seconds = time.process_time() - start
    assert len(points) == WANTED and all(search.to_config(point) in space for point in points)
    return seconds


def seconds_per_rejection(space):
    rng, start = Random(0), time.process_time()
    for _ in range(REJECTION_TRIES):
        config = {name: knob.value(rng.randrange(knob.size)) for name, knob in space.knobs.items()}
        all(constraint.holds(config) for constraint in space.constraints)
    return (time.process_time() - start) / REJECTION_TRIES


def verdict(knobs, where):
    try:
        require_satisfiable(at.Space(knobs, where), HOST_SECONDS)
    except at.InputError as error:
        return str(error)
    return "No verdict."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    print_machine()
    print(f"\n| Space | Points | Valid | Seconds to {WANTED} configs | By rejection, projected |")
    print("|---|---|---|---|---|")
    for name, knobs, where, valid in sparse_spaces():
        space = at.Space(knobs, where)
        ours = spread([seconds_to_sample(knobs, where, seed) for seed in seeds])
        share = valid / space.size
        rejection = WANTED / share * seconds_per_rejection(space)
        print(f"| {name} | {space.size:.1e} | {share:.1e} | {ours} | {rejection:,.0f} |")
    print("\n| Empty space | Seconds | Verdict |\n|---|---|---|")
    for name, (knobs, where) in EMPTY.items():
        start = time.process_time()
        text = verdict(knobs, where)
        print(f"| {name} | {time.process_time() - start:.2f} | {text} |")


if __name__ == "__main__":
    main()
