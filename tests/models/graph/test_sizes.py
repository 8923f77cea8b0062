"""Open sizes and strided views, against Python's integers and NumPy."""

import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotune.models.graph import sizes
from aiotune.models.graph.sizes import symbol
from aiotune.models.graph.strides import Strided

quick = settings(max_examples=200, derandomize=True, deadline=None)
VALUES = st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 40)))
TREES = st.recursive(
    st.sampled_from("abc") | st.integers(-9, 9),
    lambda tree: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), tree, tree)
        | st.tuples(st.sampled_from(["//", "%"]), tree, st.integers(1, 12))
    ),
    max_leaves=8,
)
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
ARITHMETIC |= {"//": operator.floordiv, "%": operator.mod}


def build(tree, leaf, least, most):
    if not isinstance(tree, tuple):
        return leaf(tree) if isinstance(tree, str) else tree
    function = (ARITHMETIC | {"min": least, "max": most})[tree[0]]
    return function(*(build(side, leaf, least, most) for side in tree[1:]))


def as_size(tree):
    return build(tree, symbol, sizes.minimum, sizes.maximum)


@quick
@given(TREES, VALUES)
def test_a_simplified_size_keeps_its_value_and_can_be_read_back(tree, values):
    size, wanted = as_size(tree), build(tree, values.get, min, max)
    assert sizes.evaluate(size, values) == sizes.substitute(size, values) == wanted
    assert sizes.evaluate(sizes.parse(str(size)), values) == wanted


@quick
@given(TREES, TREES, VALUES)
def test_what_is_proved_of_sizes_holds(left, right, values):
    a, b = (build(tree, values.get, min, max) for tree in (left, right))
    assert a <= b or not sizes.at_most(as_size(left), as_size(right))
    if (quotient := sizes.exact_quotient(as_size(left), as_size(right))) is not None:
        assert sizes.evaluate(quotient, values) * b == a


def test_the_branches_of_a_strided_block_have_equal_sizes():
    h = symbol("h")
    halved = (h + 2 - 3) // 2 + 1
    assert halved == (h - 1) // 2 + 1
    assert (halved - 1) // 2 + 1 == (h + 3) // 4
    assert (384 * h * symbol("b")) // (12 * h) == 32 * symbol("b")


@quick
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_a_reshaped_view_holds_what_numpy_would(shape, rng):
    def read(layout):
        layout = layout.map_sizes(lambda size: sizes.evaluate(size, values))
        strides = [8 * stride for stride in layout.strides]
        return np.lib.stride_tricks.as_strided(memory[layout.offset :], layout.shape, strides)

    memory, axes = np.arange(math.prod(shape), dtype=np.int64), range(len(shape))
    values = {f"s{axis}": side for axis, side in enumerate(shape)}
    sides = [rng.choice([side, symbol(name)]) for name, side in values.items()]
    layout = Strided.packed(sides).permuted(rng.sample(axes, len(shape)))
    step = rng.randint(1, 2)
    layout = layout.sliced(0, 0, sizes.ceil_div(layout.shape[0], step), step)
    factors, cut = rng.sample(layout.shape, len(shape)), rng.randint(0, len(shape))
    wanted = (math.prod(factors[:cut]), *factors[cut:])
    if (reshaped := layout.reshaped(wanted)) is not None:
        assert np.array_equal(read(reshaped).ravel(), read(layout).ravel())
    assert Strided.packed(layout.shape, layout.order_for_reshape(wanted)).reshaped(wanted)
