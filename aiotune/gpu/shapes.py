"""Checks the shapes that a template is given, and spells their sizes as expressions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from aiotune.core.errors import InputError, did_you_mean, require_count
from aiotune.core.jsonvalue import show, to_json
from aiotune.tasks.workloads import MAX_WORKLOADS, Workload, read_workloads

MAX_ELEMENTS = 2**31 - 2**16
"""The kernels index with 32 bits, and their tiles reach a little beyond an array."""

_REQUIRED = "height", "width", "channels", "filters"
_OPTIONAL = {"batch": 1, "groups": 1, "size": 3, "stride": 1, "padding": 0, "dilation": 1}
_PAIRS = "size", "stride", "padding", "dilation"


class Convolution(NamedTuple):
    """The sizes that the convolutions' kernels take, in their order."""

    batch: int
    height: int
    width: int
    channels: int
    filters: int
    groups: int
    size_y: int
    size_x: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int

    @classmethod
    def of(cls, workload: Workload) -> "Convolution":
        sizes = _OPTIONAL | workload
        for key in _PAIRS:
            sizes[f"{key}_y"], sizes[f"{key}_x"] = _as_pair(sizes.pop(key))
        return cls(**sizes)

    @property
    def image(self) -> tuple[int, ...]:
        return self.batch, self.height, self.width, self.channels

    @property
    def weights(self) -> tuple[int, ...]:
        return self.size_y, self.size_x, self.channels // self.groups, self.filters

    @property
    def output(self) -> tuple[int, ...]:
        rows = self.height + 2 * self.padding_y - self.dilation_y * (self.size_y - 1) - 1
        columns = self.width + 2 * self.padding_x - self.dilation_x * (self.size_x - 1) - 1
        return self.batch, rows // self.stride_y + 1, columns // self.stride_x + 1, self.filters


def read_matmuls(name: str, given: Any) -> list[Workload]:
    workloads = _read(name, given, ("m", "n", "k"), {})
    for shape in workloads:
        m, n, k = shape["m"], shape["n"], shape["k"]
        _require_small(name, shape, [(m, k), (k, n), (m, n)])
    return workloads


def read_convolutions(name: str, given: Any, *, for_winograd: bool) -> list[Workload]:
    workloads = _read(name, given, _REQUIRED, _OPTIONAL)
    for shape in workloads:
        conv, what = Convolution.of(shape), f"{name}: in ({show(shape)}),"
        if conv.channels % conv.groups or conv.filters % conv.groups:
            raise InputError(f"{what} groups must divide both channels and filters.")
        if min(conv.output) < 1:
            raise InputError(f"{what} the filter is larger than the padded image.")
        steps = conv.stride_y, conv.stride_x, conv.dilation_y, conv.dilation_x
        if for_winograd and (conv.weights[:2] != (3, 3) or max(steps) > 1):
            raise InputError(
                f"{what} size must be 3, and stride and dilation 1. gpu.conv2d takes any shape."
            )
        padded = conv.height + 2 * conv.padding_y, conv.width + 2 * conv.padding_x
        _require_small(name, shape, [conv.image, conv.weights, conv.output, padded])
    return workloads


def convolution_terms(example: Workload) -> dict[str, str]:
    """An expression for each size of a `Convolution`, over workloads with the form of `example`."""
    terms = {key: str(value) for key, value in _OPTIONAL.items()} | {key: key for key in example}
    for key in _PAIRS:
        term, is_pair = terms.pop(key), isinstance(example.get(key), list)
        for axis, letter in enumerate("yx"):
            terms[f"{key}_{letter}"] = f"{term}[{axis}]" if is_pair else term
    return terms


def _read(
    name: str, given: Any, required: Sequence[str], optional: Mapping[str, int]
) -> list[Workload]:
    """Shapes stay as they were given, so that they find their results, unless they differ in form.

    Then each gets the entries and the pairs that any other has.
    """
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        example = dict.fromkeys(required, 64)
        raise InputError(f"{name}: workloads must be a list such as [{example}], not {given!r}.")
    listed = zip(range(MAX_WORKLOADS + 1), given, strict=False)
    shapes = [_check(f"{name}: workloads[{at}]", item, required, optional) for at, item in listed]
    used = {key: value for key, value in optional.items() if any(key in each for each in shapes)}
    shapes = [shape | {key: used[key] for key in used if key not in shape} for shape in shapes]
    pairs = {key for shape in shapes for key, value in shape.items() if isinstance(value, list)}
    shapes = [shape | {key: _as_pair(shape[key]) for key in pairs} for shape in shapes]
    return read_workloads(name, shapes)


def _check(what: str, given: Any, required: Sequence[str], optional: Iterable[str]) -> Workload:
    known = [*required, *optional]
    if not isinstance(given, Mapping):
        raise InputError(f"{what} must be a dict of {', '.join(required)}, not {given!r}.")
    shape: Workload = to_json(given, what)
    for key, value in shape.items():
        if key not in known:
            hint = did_you_mean(key, known)
            raise InputError(f"{what} has {key!r}, which is none of {', '.join(known)}.{hint}")
        is_pair = key in _PAIRS and isinstance(value, list) and len(value) == 2
        for number in value if is_pair else [value]:
            require_count(f"{what}: {key}", number, 0 if key == "padding" else 1)
            if number > MAX_ELEMENTS:
                raise InputError(f"{what}: {key} can be at most {MAX_ELEMENTS:,}.")
    if missing := [key for key in required if key not in shape]:
        raise InputError(f"{what} lacks {', '.join(missing)}.")
    return shape


def _as_pair(value: Any) -> list[int]:
    return value if isinstance(value, list) else [value, value]


def _require_small(name: str, shape: Workload, arrays: Iterable[Sequence[int]]) -> None:
    if (largest := max(map(math.prod, arrays))) > MAX_ELEMENTS:
        raise InputError(
            f"{name}: ({show(shape)}) has an array of {largest:,} elements, and the templates "
            f"take at most {MAX_ELEMENTS:,}."
        )
