"""The inputs on which a library is checked: a user's, or made-up ones, at several sizes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiotune.models.graph.sizes import Sizes
from aiotune.models.tuning.input_sizes import InputSizes, show_sizes
from aiotune.models.tuning.samples import Feed, Sample

_MAX_SAMPLES = 4
_CACHE_SCALE = 0.1  # With random keys and values of size 1, a decoder magnifies every rounding.
_SMALL_INTEGERS = 1, 8  # For those that are not known to be indices. A divisor must not be 0.


@dataclass(frozen=True)
class CheckInput:
    name: str  # As in "on {name}".
    attempts: Sequence[Callable[[], Feed]]  # Each is tried until one suits the reference.
    is_given: bool = False


def check_inputs(
    input_sizes: InputSizes,
    samples: Mapping[Sample, Sizes],
    usual: Sequence[Sizes],
    index_bounds: Mapping[str, int],
    inputs: Sample | None = None,
) -> list[CheckInput]:
    """`inputs`, and samples from the smallest to the largest, or else random inputs of the
    `usual` sizes; then odd sizes, and the least."""
    ordered = sorted(samples, key=lambda sample: np.prod([*samples[sample].values()], dtype=float))
    places = np.linspace(0, len(ordered) - 1, min(len(ordered), _MAX_SAMPLES)).round().astype(int)
    given = [*filter(None, [inputs]), *(ordered[place] for place in places)]
    found = [CheckInput(sample.name, [sample.feed], is_given=True) for sample in given]
    if not input_sizes.are_numbers:
        return found
    for sizes in map(
        input_sizes.as_prompt, [*(() if given else usual), *input_sizes.awkward(usual[0])]
    ):
        at = f" at {show_sizes([sizes])}" if sizes else ""
        if given:
            cut = functools.partial(resized, input_sizes, given[-1], sizes)
            found.append(CheckInput(f"{given[-1].name}, cut or repeated to be{at[3:]}", [cut]))
        else:
            make = functools.partial(made_up, input_sizes, sizes, index_bounds)
            attempts = [functools.partial(make, level) for level in range(3)]
            found.append(CheckInput(f"random inputs{at}", attempts))
    return found


def made_up(
    input_sizes: InputSizes, sizes: Sizes, index_bounds: Mapping[str, int], caution: int = 0
) -> Feed:
    """Seeded values. With a `caution` of 1, floats are positive, for roots and logarithms,
    integers are 0 or 1, and nothing is masked. With 2, floats are below 1, and integers are 1."""
    rng, feed = np.random.default_rng(0), {}
    values: Any
    for name, port in input_sizes.ports.items():
        shape, kind = input_sizes.shape(name, sizes), np.dtype(port.dtype).kind
        if name in input_sizes.counts.values() or ("mask" in name.lower() and len(shape) == 2):
            # Every row has a real token, and most have padding after theirs.
            length = max(shape[-1], 1)
            values = np.arange(shape[-1]) <= rng.integers(length // 2, length, (*shape[:-1], 1))
            values |= caution > 0
        elif kind == "b":
            values = rng.random(shape) < 0.5
        elif kind in "iu":
            bound = min(index_bounds.get(name, 0), np.iinfo(port.dtype).max)
            ranges = [(0, bound) if bound else _SMALL_INTEGERS, (0, 2), (1, 2)]
            values = rng.integers(*ranges[caution], shape)
        else:
            values = rng.standard_normal(shape, np.float32)
            values = [values, np.abs(values) + 0.1, 0.5 + 0.4 * np.tanh(values)][caution]
            if any(input_sizes.roles.get(str(side)) == "cache" for side in port.shape or ()):
                values *= _CACHE_SCALE
        feed[name] = np.asarray(values, port.dtype)
    return feed


def resized(input_sizes: InputSizes, sample: Sample, sizes: Sizes) -> Feed:
    """A sample whose open axes are cut short or repeated, so that its values still suit."""
    feed = dict(sample.feed())
    for name in feed:
        for axis, side in enumerate(input_sizes.shape(name, sizes)):
            if feed[name].shape[axis]:
                feed[name] = np.take(feed[name], np.arange(side), axis, mode="wrap")
            else:
                shape = feed[name].shape
                feed[name] = np.zeros_like(
                    feed[name], shape=(*shape[:axis], side, *shape[axis + 1 :])
                )
    return feed
