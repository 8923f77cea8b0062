"""What version 0.1 did with `inout` of tensors and containers, and with tensors that grow."""

import numpy as np
import pytest

import aiotune as at
from aiotune.tasks.fingerprint import digest
from tests.helpers import statuses, tune_one
from tests.tasks.python.test_arguments import Pair, errors, failing

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__")  # From `tensor += array`.

STEP = np.ones(4, np.float32)


def add_array(x, amount):
    x += amount * STEP


def add_to_tensor(x, amount):
    x.add_(amount)


ADDERS = {
    "tensor": add_to_tensor,
    "from_numpy": lambda x, amount: torch.from_numpy(x).add_(amount),
    "method": lambda x, amount: x.fill(x[0] + amount),
    "operator": add_array,
}
REFERENCES = {
    "none": {},
    "either": {"reference": lambda x: x + 1},
    "tensor": {"reference": lambda x: x.add(1)},
    "array": {"reference": lambda x: x.copy() + 1},
}


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize("adder", ADDERS)
def test_an_inout_tensor_is_given_in_the_form_that_works(adder, reference):
    def add(x, way):
        ADDERS[adder](x, way)

    ways = [1, 2, 1.0] if reference == "none" else [2, 1, 3, 1.0]
    found = errors(add, ways, args=(at.inout(torch.ones(4)),), **REFERENCES[reference])
    assert [way for way in ways if found[way]] == [way for way in ways if way != 1]


def test_the_reference_follows_the_candidates_to_arrays():
    def reference(x):
        x.sort()  # Only an array is sorted in place.
        return x

    def sort(x, way):
        x.sort(kind=way)

    args = (at.inout(torch.tensor([3.0, 1, 2])),)
    assert failing(sort, ["stable", "heapsort"], args=args, reference=reference) == []


def test_a_function_that_needs_tensors_keeps_them():
    def add(x, way):
        (add_to_tensor if way.startswith("tensor") else add_array)(x, 1)

    options = {"args": (at.inout(torch.ones(4)),), "reference": lambda x: x + 1}
    assert failing(add, ["tensor", "array", "tensor again"], **options) == ["array"]


async def test_a_run_gives_arrays_in_every_worker():
    def add(x, amount):
        torch.from_numpy(x).add_(amount)

    args = (at.inout(torch.linspace(1, 2, 64)),)
    task = at.Function(add, {"amount": [1, 2]}, args=args, default={"amount": 1})
    assert statuses(await tune_one(task), "amount") == {1: "ok", 2: "wrong_answer"}


@pytest.mark.parametrize(
    "value", [torch.ones(2, 3).T, Pair(STEP, STEP), (torch.ones(4),) * 2, [torch.ones(4), STEP]]
)
def test_inout_is_hashed_as_the_array_that_numpy_makes(value):
    assert digest(at.inout(value)) == digest(at.inout(np.asarray(value)))


@pytest.mark.parametrize(
    "parts", [(torch.ones(2), torch.ones(3)), [torch.ones(2, dtype=torch.bfloat16)]]
)
def test_inout_marks_each_tensor_that_cannot_be_stacked(parts):
    assert [id(mark.array) for mark in at.inout(parts)] == [*map(id, parts)]


def test_a_kernel_is_sent_no_tensor():
    source = "void clear(float *x) { x[0] = K; }"
    task = at.CKernel(source, "clear", {"K": [0]}, args=(at.inout(torch.ones(4)),))
    assert type(task._check_spec().args[0].array) is np.ndarray


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("reference", ["none", "grows", "allocates"])
def test_a_tensor_can_grow(reference):
    def scale(y, x, way):
        assert y.shape == (1,)
        return torch.mul(x, way, out=y)

    references = {"grows": lambda y, x: scale(y, x, 2), "allocates": lambda y, x: 2 * x}
    options = {"reference": references[reference]} if reference != "none" else {}
    args = (torch.ones(1), torch.linspace(1, 2, 4096))
    assert failing(scale, [2, 3, 2.0], args=args, **options) == [3]
