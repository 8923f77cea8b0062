"""Tensors and nested arrays among a `Function`'s arguments, and leftovers in what it returns."""

import collections
import dataclasses
import threading

import numpy as np
import pytest

import aiotune as at
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure
from aiotune.measure.arguments import Arguments
from aiotune.measure.sampling import SamplingBudget
from aiotune.tasks.python.function_harness import FunctionHarness
from tests.helpers import statuses, tune_one

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: object


class Plain:
    def __init__(self, first, other=None):
        self.first, self.other = first, other


NESTINGS = {
    "tuple": (lambda a: (a, 1), lambda c: c[0]),
    "namedtuple": (lambda a: Pair(a, "text"), lambda c: c.first),
    "dataclass": (Frozen, lambda c: c.first),
    "deep": (lambda a: {"k": [(Plain(a),)]}, lambda c: c["k"][0][0].first),
    "object": (Plain, lambda c: c.first),
    "locked": (lambda a: Plain(a, threading.Lock()), lambda c: c.first),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["numpy", "torch"])
def library(request):
    return pytest.importorskip(request.param)


def errors(function, ways, **options):
    """Measure each way in turn in this process, as one worker would. None stands for a pass."""
    task = at.Function(function, {"way": ways}, **options)
    harness = FunctionHarness(function, task._check_spec())
    harness.open()
    if "reference" not in options:
        harness.run_baseline({"way": ways[0]}, None)
    found = {}
    for way in ways:
        try:
            harness.sample({"way": way}, None, SamplingBudget(Timing(number=2, repeat=2), 0, 60))
            found[way] = None
        except Failure as failure:
            found[way] = str(failure)
    return found


def failing(function, ways, **options):
    return [way for way, error in errors(function, ways, **options).items() if error]


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_nested_array_is_fresh_for_every_call(library, nesting):
    wrap, unwrap = NESTINGS[nesting]

    def double(nested, way):
        array = unwrap(nested)
        assert array.sum() == 4
        array *= way
        return array

    options = {"args": (wrap(library.ones(4)),), "reference": lambda c: 2 * unwrap(c)}
    assert failing(double, [2, 3, 2.0], **options) == [3]


@pytest.mark.parametrize("nesting", [name for name in NESTINGS if name != "locked"])
def test_a_nested_array_is_guarded(library, nesting):
    wrap, unwrap = NESTINGS[nesting]
    arguments = Arguments([wrap(library.ones(4))], row_major=False)
    np.lib.stride_tricks.as_strided(np.asarray(unwrap(arguments.values[0])), (5,))[4] = 0
    with pytest.raises(Failure, match=r"past the end of array 1 of args\[0\]"):
        arguments.check_writes()


def test_an_attribute_that_is_rebound_is_restored():
    def step(state, way):
        state.first = state.first + 1
        return Plain(Frozen(state.first * way))

    options = {"args": (Plain(np.ones(3)),), "reference": lambda s: Plain(Frozen(s.first + 1))}
    assert failing(step, [1, 2, 1.0], **options) == [2]


def test_views_keep_their_strides_and_their_overlap(library):
    whole = library.zeros((4, 4))

    def mark(views, way):
        assert not views[0].any()
        views[1][:] = 1
        return views[0].sum() + views[2].sum()

    views = (whole, whole[:, 0], library.broadcast_to(library.ones(1), (3,)))
    assert not failing(mark, [1, 2], args=(views,), reference=lambda views: 7.0)


async def test_marks_work_inside_containers():
    def split(results, state, x, way):
        results["low"][:] = x - 1
        results["high"][: None if way == "whole" else 2] = x[: None if way == "whole" else 2] * 0
        state.first[:] += x

    outs = {"low": at.out(4, float), "high": at.out(4, float)}
    task = at.Function(
        split,
        {"way": ["whole", "part"]},
        args=(outs, Pair(at.inout(np.ones(4)), 0), np.arange(4.0)),
        reference=lambda state, x: ({"low": x - 1, "high": x * 0}, state.first + x),
    )
    assert statuses(await tune_one(task, confirm=False), "way") == {
        "whole": "ok",
        "part": "wrong_answer",
    }


@pytest.mark.parametrize("nesting", [name for name in NESTINGS if name != "locked"])
def test_inout_marks_each_array_of_a_container(library, nesting):
    wrap, unwrap = NESTINGS[nesting]

    def add(state, way):
        unwrap(state)[:] += way

    options = {"reference": lambda state: wrap(unwrap(state) + 1)}
    assert failing(add, [1, 2, 1.0], args=(at.inout(wrap(library.ones(4))),), **options) == [2]


async def test_an_unmarked_output_tensor_holds_no_earlier_answer(torch):
    def negate(y, x, count):
        torch.neg(x[:count], out=y[:count])
        return y

    args = (torch.zeros(64), torch.linspace(1, 2, 64))
    task = at.Function(negate, {"count": [64, 63]}, args=args, default={"count": 64})
    assert statuses(await tune_one(task, confirm=False), "count") == {64: "ok", 63: "wrong_answer"}


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "int64", "bool"])
def test_marked_tensors_are_poisoned_and_refreshed(torch, name):
    dtype = getattr(torch, name)

    def clear(y, total, way):
        assert total.sum() == 3
        y[:way] = torch.zeros(way).to(dtype)
        total.add_(1)

    args = (at.out(4, dtype), at.inout(torch.ones(3)))
    options = {"args": args, "reference": lambda total: (torch.zeros(4).to(dtype), total + 1)}
    assert failing(clear, [4, 3], **options) == [3]


def test_a_tensor_may_be_a_workspace_but_an_input_must_be_kept(torch):
    def total(x, workspace, way):
        result = (workspace.copy_(x) if way == "workspace" else x).sum()
        if way == "spoil":
            x.zero_()
        return result

    args = (torch.ones(5), torch.rand(5))
    found = errors(total, ["workspace", "spoil", "plain"], args=args, reference=lambda x, w: 5.0)
    assert found.pop("spoil").startswith("changed args[0], which is an input")
    assert not any(found.values())


def test_a_module_keeps_its_parameters_and_loses_its_gradients(torch):
    def train(model, optimizer, x, way):
        model(x).square().sum().backward()
        optimizer.step()
        return model[0].weight, model[1].running_mean

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    args = (model, torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.rand(8, 3))
    assert not failing(train, [1, 2], args=args)


def test_unusual_tensors_reach_the_function_as_they_are(torch):
    leaf = torch.ones(2, requires_grad=True)
    last = torch.ones(1, 2, 3, 4).to(memory_format=torch.channels_last)

    def use(empty, last_, sparse, leaf, loss, scalar, way):
        assert (last_.stride(), empty.shape) == (last.stride(), (0,))
        (gradient,) = torch.autograd.grad(loss, leaf, retain_graph=True)
        return torch.add(sparse.to_dense() * scalar, gradient, out=empty)

    args = torch.empty(0), last, torch.ones(2).to_sparse(), leaf, leaf.sum(), torch.tensor(2.0)
    assert not failing(use, [1, 2], args=args, reference=lambda *args: [3.0, 3.0])


@pytest.mark.parametrize("size", [8, 5000, 300_000])
@pytest.mark.parametrize("memory", ["freed", "kept"])
def test_a_result_cannot_pass_on_leftovers(library, memory, size):
    kept = []

    def copy(x, way):
        if not kept:
            kept.append(library.empty_like(x))
        y = kept[0] if memory == "kept" else library.empty_like(x)
        y[: size - way] = x[: size - way]
        return {"y": y[:]}

    assert failing(copy, [0, 1, 2], args=(library.ones(size),)) == [1, 2]


def test_a_kept_array_may_hold_constants(library):
    table, framed = library.ones(3), library.full((4,), 7.0)

    def fill(x, way):
        framed[1:] = x * table
        return framed, table

    options = {"args": (library.ones(3),), "reference": lambda x: ([7.0, 1, 1, 1], x)}
    assert not failing(fill, [1, 2], **options)
