import ctypes
import math
import random
from pathlib import Path

import aiotune as at
from aiotune.records.c_file.constraint_code import Term, constraint_code, helpers_for
from aiotune.records.dispatch_rule import Feature, TreeSplit
from tests.records.c_file.building import build, compilers, dispatch_of

SIZES = [0, 1, -1, 2, 3, -7, 12, 64, 97, 2**31, 2**40 + 1, 2**63 - 1, -(2**63)]
TRAPS = "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
WRITTEN = [
    "m * n >= 4096",
    "m // n == -4 or m % n == 2",
    "K <= m < n <= 64",
    "m in (1, 2, K) and n not in range(0, 64, 4)",
    "(m or n) + (m and K) > 3",
    "OFF is None or m % OFF == 0",
    "MODE == 'wide' and m > n or m == MODE",
    "TILE[m] > n",
    "[m, n] == TILE or sum([m, n, K]) == prod(TILE)",
    "ceil(m / 4) * 4 - m < 2 if abs(m) < 100 else floor(log2(n)) == 6",
    "-99 < m < 99 and round(m / 2) == int(m / 2) and m / 2 % 1.5 != 0.5 and m // 2.5 < 3",
    "0 <= n < 13 and (m << n) >> 2 != ~m ** 1 & 2 ** n",
    "gcd(m, n) == 1 and any([m > 2, n > 2]) and len([m, n]) == 2",
    "n >= 0 and sqrt(n) > max(m, 2.5)",
    "m < 2 ** 70 and m % (K - 3) == 0",
]


def random_number(rng, depth):
    """It has few enough factors to fit 128 bits."""
    if not depth:
        return rng.choice(["m", "n", "K", "2", "-5", "0"])
    left, right = random_number(rng, depth - 1), random_number(rng, rng.randrange(depth))
    forms = ["({} + {})", "({} - {})", "({} // {})", "({} % {})", "min({}, {})", "({} ^ {})"]
    return rng.choice([*forms, "({} < {})", *["({} * {} // 8)"] * (depth == 1)]).format(left, right)


def in_python(text, values):
    try:
        return bool(eval(text, vars(math) | values))  # noqa: S307 (the judge is Python itself)
    except (ZeroDivisionError, IndexError, ValueError):
        return False


def test_a_constraint_means_in_c_what_it_means_in_python():
    rng, knobs = random.Random(0), {"K": 3, "OFF": None, "MODE": "wide", "TILE": [2, 12]}
    texts = WRITTEN + [f"{random_number(rng, 3)} <= {random_number(rng, 2)}" for _ in range(60)]
    entries = {name: Term(f"(aiotune_int){name}") for name in "mn"}
    cases = "".join(
        f"case {at}: return {constraint_code(text, entries | knobs)} && !flag;\n"
        for at, text in enumerate([*texts, "m * n * m * n > 0"])
    )
    Path("holds.c").write_text(
        f"/* its source: cc -O0 holds.c\n*/\n{helpers_for(cases)}"
        "int holds(int which, long long m, long long n) {\n"
        f"int flag = 0, *failed = &flag;\nswitch (which) {{\n{cases}}}\nreturn -1;\n}}\n"
    )
    for compiler in compilers():
        holds = build("holds.c", compiler, *TRAPS, "-Wno-tautological-compare").holds
        holds.argtypes = ctypes.c_int, ctypes.c_longlong, ctypes.c_longlong
        for which, text in enumerate(texts):
            for m, n in ((m, n) for m in SIZES for n in SIZES):
                expected = in_python(text, knobs | {"m": m, "n": n})
                assert holds(which, m, n) == expected, (text, m, n)
        assert (holds(len(texts), 2**31, 2**31), holds(len(texts), 2**62, 2**62)) == (1, 0)


def random_tree(rng, depth):
    if not depth:
        return tuple(rng.randrange(4) for _ in range(3))
    entry = rng.choice(["shape[0]", "shape[1]", "density", "threads"])
    feature, threshold = rng.choice(
        [
            (Feature("product", (entry, rng.choice(["shape[0]", "threads"]))), rng.uniform(0, 500)),
            (Feature(rng.choice(["remainder", "padding"]), (entry,), rng.choice([4, 6])), 0.125),
            (Feature("equals", (entry,), rng.choice([8, 2, "text"])), 0.5),
        ]
    )
    return TreeSplit(feature, threshold, random_tree(rng, depth - 1), random_tree(rng, depth - 1))


def test_the_file_chooses_as_the_rule_does():
    rng = random.Random(0)

    def workload(low):
        shape = [rng.randint(low, 40), rng.randint(low, 40)]
        return {"shape": shape, "density": rng.choice([0.5, 2.0, 7.25]), "threads": 2}

    tuned = [*{str(each): each for each in (workload(1) for _ in range(30))}.values()]
    task = at.CKernel(
        "int f(int rows, float density, long n) { return K + 0 * (rows + density + n); }",
        "f",
        {"K": [2, 3, 5]},
        workloads=tuned,
        args=lambda rng, shape, density: (shape[0], density, shape[1]),
        flags="-O1",
    )
    dispatch = dispatch_of(
        task,
        [{"K": 2}, {"K": 3}, {"K": 5}],
        trees=tuple(random_tree(rng, 4) for _ in range(4)),
        exact=tuple((each, rng.choice([0, 1, 2, None])) for each in tuned),
        constraints=("shape[0] % K == 0 or K * threads < shape[1] * density",),
    )
    dispatch.write("f.c")
    workloads, expected = [*tuned, *(workload(-3) for _ in range(1000))], []
    for each in workloads:
        try:
            expected.append(dispatch.configs.index(dispatch.get(each)))
        except at.InputError:
            expected.append(-1)
    assert {*expected} == {-1, 0, 1, 2}
    for compiler in compilers():
        choose = build("f.c", compiler, *TRAPS).f_variant
        choose.argtypes = ctypes.c_longlong, ctypes.c_longlong, ctypes.c_double
        assert [choose(*each["shape"], each["density"]) for each in workloads] == expected
