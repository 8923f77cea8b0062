"""Whatever is derived from an array has that array's properties."""

import numpy as np
import pytest

from aiotune.measure import derived_inputs as derived

DERIVATIONS = (
    *(derived.scaled, derived.shuffled, derived.resampled),
    *(derived.changed_in_part, derived.nudged),
)


def rises(array):
    return np.all(np.diff(array) >= 0)


def rows_sum_to_one(array):
    return np.allclose(array.reshape(-1, 50).sum(axis=1), 1, atol=1e-5)


def probabilities(rng):
    return rng.dirichlet(np.ones(50), 40).astype("f4")


def positive_definite(rng):
    return (root := rng.random((30, 30))) @ root.T + np.eye(30)


def is_positive_definite(array):
    matrix = array.reshape(30, 30)
    return np.array_equal(matrix, matrix.T) and np.linalg.eigvalsh(matrix).min() > 0


KINDS = {
    "normal": (lambda rng: rng.standard_normal(999, "f4"), lambda array: True),
    "half": (lambda rng: (rng.random(99) + 1).astype("f2"), lambda array: array.min() >= 1),
    "indices": (lambda rng: rng.integers(5, 70, 500), lambda array: array.min() >= 5),
    "float indices": (lambda rng: rng.integers(9, size=99) * 1.0, lambda a: np.all(a % 1 == 0)),
    "permutation": (lambda rng: rng.permutation(300), lambda array: len(set(array)) == 300),
    "sorted": (lambda rng: np.sort(rng.standard_normal(500)), rises),
    "sorted rows": (lambda rng: np.sort(rng.random((60, 20))), rises),
    "offsets": (
        lambda rng: np.sort([0, 900, *rng.integers(900, size=99)]),
        lambda array: rises(array) and (array[0], array[-1]) == (0, 900),
    ),
    "probabilities": (probabilities, rows_sum_to_one),
    "flat probabilities": (lambda rng: probabilities(rng).ravel(), rows_sum_to_one),
    "unit vectors": (lambda rng: np.sqrt(probabilities(rng)), lambda a: rows_sum_to_one(a * a)),
    "positive definite": (positive_definite, is_positive_definite),
    "flat positive definite": (lambda rng: positive_definite(rng).ravel(), is_positive_definite),
    "triangular": (lambda rng: np.tril(rng.random((40, 40))), lambda a: not np.triu(a, 1).any()),
    "columns": (
        lambda rng: np.sort(rng.integers(99, size=(80, 6))).ravel(),
        lambda array: rises(array.reshape(80, 6)),
    ),
    "parents": (
        lambda rng: rng.integers(np.arange(1, 900)),
        lambda array: np.all(array <= np.arange(899)),
    ),
}
UNCHANGEABLE = {"columns", "parents"}


@pytest.mark.parametrize("kind", KINDS)
def test_properties_are_kept(kind):
    make, holds = KINDS[kind]
    for seed in range(12):
        array = make(np.random.default_rng(seed))
        before = array.copy()
        results = [derived.derive(way, array, seed) for way in DERIVATIONS]
        changed = [new for new in results if new is not None]
        assert np.array_equal(array, before)
        assert changed or kind in UNCHANGEABLE
        for new in changed:
            assert (new.shape, new.dtype) == (array.shape, array.dtype)
            assert array.min() <= new.min() <= new.max() <= array.max()
            assert holds(new)


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f8", "c8", "U2", "i4,f4"])
@pytest.mark.parametrize("shape", [(), (1,), (2,), (3, 3), (1, 5), (2, 2, 2), (40,)], ids=str)
def test_any_array_is_taken(dtype, shape):
    array = np.asarray(9 * np.random.default_rng(0).random(shape)).astype(dtype)
    for way in DERIVATIONS:
        new = derived.derive(way, array, 1)
        assert new is None or (new.shape, new.dtype) == (shape, array.dtype)
