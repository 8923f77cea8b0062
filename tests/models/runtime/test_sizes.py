"""Open sizes: how they are evaluated and checked, and what follows from them."""

import ctypes
import mmap
import random
import types

import numpy as np
import pytest

from aiotune import InputError
from aiotune.models.backend.library import LayerDispatch, Variant
from aiotune.models.graph.memory_plan import plan_memory
from aiotune.models.graph.program import Requirement
from aiotune.models.graph.sizes import maximum, minimum, symbol
from aiotune.models.runtime.native import NativeModel
from aiotune.records.dispatch_rule import Feature, Rule, TreeSplit
from tests.models.guard_pages import forbid
from tests.models.runtime import programs
from tests.models.runtime.programs import Builder, M, N, assert_sums, floats, kernel, layer_of


def empty_rows(rows):
    return np.empty((rows, 0), np.float32)


def test_sizes_are_what_python_computes():
    formulas = [
        lambda n, m, low, high: 3 * n * m + 2 * n + 1,
        lambda n, m, low, high: (n - 7) // 3 + 3,
        lambda n, m, low, high: ((n + 1) // 2 + 1) // 2 * m,
        lambda n, m, low, high: (n - 30) // (m + 1) + 30,
        lambda n, m, low, high: low(n, 2 * m) + high(n - m, 4),
        lambda n, m, low, high: n % 4,
    ]
    builder = Builder()
    builder.input("a", N, 0), builder.input("b", M, 0)
    for index, formula in enumerate([*formulas, lambda n, m, *_: n // m]):
        size = formula(N, M, minimum, maximum)
        builder.output(f"y{index}", builder.call("fill", sizes=[size, size]))
    model, rng = builder.load(), random.Random(0)
    for n, m in [(0, 0), (5, 0), *((rng.randrange(40), rng.randrange(9)) for _ in range(300))]:
        expected = [formula(n, m, min, max) for formula in formulas] + [n // max(m, 1)]
        found = model(a=empty_rows(n), b=empty_rows(m))
        assert [output.tolist() for output in found] == [[size] * size for size in expected]


def test_a_symbol_that_two_inputs_give_differently_names_both():
    model = programs.reversed_sum().load()
    with pytest.raises(InputError, match=r"'a' of shape \[3\] and input 'b' of shape \[4\].* n,"):
        model(a=floats(3), b=floats(4))
    assert_sums(model)


def test_a_requirement_names_only_the_inputs_that_gave_its_sizes():
    builder = programs.reversed_sum()
    builder.input("other", M)
    builder.program.requirements.append(Requirement(N + 1, "<=", 8, "100% of %s needs a row"))
    model = builder.load()
    assert len(model(a=floats(7), b=floats(7), other=floats(99))[0]) == 7
    for _ in range(2):
        with pytest.raises(InputError) as caught:
            model(a=floats(8), b=floats(8), other=floats(1))
        assert str(caught.value) == (
            "The model cannot run on input 'a' of shape [8]: 100% of %s needs a row (9 is more "
            "than 8)."
        )


def test_a_symbol_is_solved_from_an_axis_that_is_linear_in_it():
    builder = Builder()
    builder.input("mask", N + 2 * M), builder.input("ids", N)
    model = builder.output("y", builder.call("fill", sizes=[1, M])).load()
    assert model(mask=floats(11), ids=floats(3))[0] == 4
    for length in (10, 1):
        with pytest.raises(InputError, match=r"axis 0 of 'mask' must be 2\*m \+ n"):
            model(mask=floats(length), ids=floats(3))


def test_a_negative_size_is_refused_even_if_another_cancels_its_sign():
    builder = Builder()
    builder.input("image", N)
    model = builder.output("y", builder.call("fill", sizes=[(N - 3) * (N - 3), N - 3])).load()
    assert model(image=floats(5))[0].tolist() == [2] * 4
    with pytest.raises(InputError, match=r"'image' of shape \[1\].*negative"):
        model(image=floats(1))


@pytest.mark.parametrize("is_output", [True, False])
def test_a_size_that_overflows_or_cannot_be_allocated_is_an_error(is_output):
    builder = Builder()
    builder.input("x", N, 0)
    square = builder.call("fill", sizes=[N * N, 7])
    builder.output("y", square if is_output else builder.call("reverse", square, sizes=[1]))
    model = builder.load()
    for rows, message in (2**40, "overflows"), (2**31, "overflows"), (2**24, "Cannot allocate"):
        with pytest.raises(InputError, match=rf"{message}.* input 'x' of shape \[{rows}, 0\]"):
            model(x=empty_rows(rows))
        assert model(x=empty_rows(3))[0][0] == 7


@pytest.mark.parametrize("is_output", [True, False])
@programs.needs_linux
def test_memory_that_the_system_refuses_is_an_error(is_output):
    builder = Builder()
    builder.input("x", N, 0)
    large = builder.call("fill", sizes=[N, 7])
    builder.output("y", large if is_output else builder.call("reverse", large, sizes=[1]))
    import resource

    model, limits = builder.load(), resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as usage:
        mapped = int(usage.read().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (128 << 20), limits[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot allocate .*input 'x' of shape"):
            model(x=empty_rows(100_000_000))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert model(x=empty_rows(3))[0][0] == 7


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "float16", "float32"])
def test_a_count_follows_the_values_of_its_input(dtype):
    builder, tokens = Builder(), symbol("tokens")
    builder.input("mask", N, dtype=dtype)
    builder.program.counts["tokens"] = "mask"
    model = builder.output("y", builder.call("fill", sizes=[tokens, tokens])).load()
    for mask, count in ([1, 0, 1], 2), ([-1, 2, 1], 3), ([0, -0.0, 0], 0), ([], 0):
        assert model(mask=np.array(mask, dtype))[0].tolist() == [count] * count


def random_tree(rng, depth):
    if not depth:
        return tuple(rng.randrange(50) for _ in range(3))
    kind = rng.choice(["product", "remainder", "padding"])
    if kind == "product":
        test = Feature(kind, rng.choice([("1",), ("0", "1"), ("1", "2")])), rng.randrange(120)
    else:
        test = Feature(kind, (rng.choice("1112"),), rng.choice([3, 4, 16])), rng.choice([0, 0.04])
    return TreeSplit(*test, random_tree(rng, depth - 1), random_tree(rng, depth - 1))


def test_the_runtime_chooses_the_variant_that_a_dispatchers_rule_does():
    rng, sizes = random.Random(0), {"a": 10, "b": 20, "c": 30}
    trees = tuple(random_tree(rng, 5) for _ in range(2))
    variants = [
        Variant(kernel("subtract" if name == "b" else "add"), (1, size, 0), name, {})
        for name, size in sizes.items()
    ]
    exact = tuple(({"0": 1, "1": size, "2": 0}, at) for at, size in enumerate(sizes.values()))
    rule = Rule(("0", "1", "2"), (), ({}, {}, {}), trees, exact)
    builder = Builder()
    x = builder.input("x", N)
    builder.output("y", builder.call("add", x, x))
    model = builder.load(variants={layer_of("add").digest: LayerDispatch(variants, trees)})
    ran = [model.profile(x=floats(size))[0][0] for size in range(1, 130)]
    assert ran == ["abc"[rule.choose("", {"0": 1, "1": n, "2": 0})] for n in range(1, 130)]
    assert min(map(ran.count, sizes)) > 3
    assert [model(x=np.ones(size, "f"))[0][0] for size in sizes.values()] == [2, 0, 2]
    assert model.profile(x=floats(0)) == []


def test_choices_have_their_own_packing_and_panel_width():
    builder, layer, weights = Builder(), layer_of("add"), floats(100_000)
    packed = builder.constant(weights)
    packed.packed_for = builder.program.panel_widths["width"] = layer
    builder.output("y", builder.call("add", builder.input("x", weights.size), packed))
    builder.output("width", builder.call("fill", sizes=[1, symbol("width")]))
    algorithms = types.SimpleNamespace(
        packing=lambda config: config["scale"],
        panel_width=lambda config: config["scale"],
        pack=lambda config, array: array * config["scale"],
    )
    first, *others = (
        {layer.digest: LayerDispatch([Variant(kernel(name), (), name, {"scale": scale})])}
        for name, scale in [("add", 2), ("subtract", 2), ("add", 4)]
    )
    path = builder.write(variants=first, alternatives=others, algorithms={layer.digest: algorithms})
    assert 2 * weights.nbytes < path.stat().st_size < 2.5 * weights.nbytes
    model = NativeModel(path)
    for choice, factor in enumerate([2, -2, 4]):
        model.choose(choice)
        y, width = model.run({"x": np.zeros_like(weights)})
        np.testing.assert_array_equal(y, weights * factor)
        assert width == abs(factor)
    model.choose(3)
    with pytest.raises(InputError, match="no choice 3"):
        model.run({"x": weights})


def before_a_guard_page(array):
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    guard = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)) + size)
    forbid(guard, mmap.PAGESIZE)
    guarded = np.ndarray(array.shape, array.dtype, memory, size - array.nbytes)
    guarded[...] = array
    return guarded


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_are_right_at_sizes_far_from_those_planned(seed):
    rng, builder, steps = random.Random(seed), Builder(), []
    buffers = [builder.input("a", N), builder.input("b", M), builder.input("c", 50)]
    for _ in range(80):
        left = rng.randrange(len(buffers))
        alike = [i for i, other in enumerate(buffers) if other.elements == buffers[left].elements]
        steps.append(reads := [left, rng.choice(alike)][: rng.randint(1, 2)])
        name = "subtract" if len(reads) == 2 else "reverse"
        buffers.append(builder.call(name, *(buffers[read] for read in reads)))
    for index in range(-20, 0, 2):
        builder.output(f"y{index}", buffers[index])
    model = builder.load(threads=2)
    for _ in range(25):
        sizes = [*rng.choices([0, 1, 3, 17, 97, 1025, 20_000], k=2), 50]
        values = [before_a_guard_page(floats(size, size)) for size in sizes]
        found = model(dict(zip("abc", values, strict=True)))
        for first, *rest in steps:
            values.append(values[first] - values[rest[0]] if rest else values[first][::-1])
        for output, expected in zip(found, values[-20::2], strict=True):
            np.testing.assert_array_equal(output, expected)


def test_a_chain_needs_two_buffers():
    builder = Builder()
    value = builder.input("x", N)
    for _ in range(30):
        value = builder.call("reverse", value)
    levels = {}
    for buffer, below in plan_memory(builder.output("y", value).program).items():
        levels[buffer] = max((levels[other] + 1 for other in below), default=0)
    assert (len(levels), set(levels.values())) == (29, {0, 1})
