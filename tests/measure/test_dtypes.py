from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from aiotune.core.trial import Failure
from aiotune.measure.check import ExpectedArray, Tolerance
from tests.measure.test_check import passes

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
POINT = np.dtype([("id", "i4"), ("at", "f4", (2,)), ("inner", [("z", "c16")]), ("tag", "S2")], True)


def narrowed(library, name, values, units=0):
    """The values in that type, each so many units in the last place further from zero."""
    module = pytest.importorskip(library)
    if library == "torch":
        tensor = module.tensor(values).to(getattr(module, name))
        bits = tensor.view(module.int16 if name == "bfloat16" else module.int8)
        return (bits + units).view(tensor.dtype)
    array = np.array(values).astype(getattr(module, name))
    return (array.view(f"u{array.itemsize}") + units).view(array.dtype)


@pytest.mark.parametrize("library", ["ml_dtypes", "torch"])
@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_have_tolerances(library, name):
    values = np.random.default_rng(0).uniform(1, 2, 50)
    exact, near, far = (narrowed(library, name, values, units) for units in (0, 1, 20))
    assert passes({"y": exact}, {"y": near})
    assert not passes(exact, far)
    assert not passes(exact, near, rtol=0, atol=0)
    assert passes(exact, far, atol=100)
    assert passes(values, exact, rtol=0.13)
    assert not passes(values.astype("f4"), exact)


@pytest.mark.parametrize("name", [*NARROW, "float4_e2m1fn", "float6_e2m3fn", "int4"])
def test_poison_of_a_narrow_type_fails_in_every_element(name):
    values = np.array([0, 1, -2]).astype(getattr(pytest.importorskip("ml_dtypes"), name))
    expected, got = ExpectedArray(values, "it", Tolerance(atol=1)), values.copy()
    got[...] = expected.poison(got.dtype)
    with pytest.raises(Failure, match="3 of 3 values differ"):
        expected.check(got)


@pytest.mark.parametrize("number", [Decimal, Fraction])
def test_exact_numbers_take_only_a_given_tolerance(number):
    assert not passes(number("1"), number("1.001"))
    assert passes(number("1"), number("1.001"), rtol=0.01)
    assert not passes(number("1"), number("1.1"), rtol=0.01)


def test_each_field_of_a_struct_has_its_own_tolerance():
    def points(number=1_000_000, at=1.0, z=1j, tag=b"a"):
        return np.array([(number, (at, np.nan), (z,), tag)] * 2, POINT)

    assert passes(points(), points(at=1.00001, z=1e-12 + 1j))
    for change in ({"number": 1_000_001}, {"at": 1.01}, {"z": 1.00001j}, {"tag": b"b"}):
        assert not passes(points(), points(**change))
    assert passes(points(), points(at=1.01), rtol=0.1)
    assert not passes(points(), np.zeros(2))
    expected = ExpectedArray(points(), "it", Tolerance())
    for name in POINT.names:
        got = points()
        got[name] = expected.poison(POINT)[name]
        with pytest.raises(Failure, match=rf"it\['{name}'\]"):
            expected.check(got)
