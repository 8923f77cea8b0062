"""The rule that picks a variant for a workload. It is plain data, and means the same in C.

1. A workload in `exact` gets the variant that is listed there.
2. Otherwise each decision tree leads to a leaf, which has a whole-number penalty for each variant.
3. Of the variants that the constraints allow, the least sum of penalties wins, and then the first.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import Config, canonical, show, to_json
from aiotune.space.expression import Expression

Workload = dict[str, Any]
Valid = Callable[[Config, Workload], bool]

MAX_PENALTY = 1 << 20
_LARGEST_SIZE = 2**63


@dataclass(frozen=True)
class Feature:
    """A double that is computed from a workload's entries, as `flatten` names them.

    - `product`: the entries, multiplied from left to right. One entry gives itself.
    - `remainder`: `(x % operand) / x`, the share of `x` that whole tiles leave over.
    - `padding`: `(-x % operand) / x`, the share by which whole tiles overshoot it.
    - `equals`: 1 if the entry is `operand`, and otherwise 0.

    The two shares are 0 unless `x > 0`. An entry that is absent, or not a number, counts as 0.
    """

    kind: Literal["product", "remainder", "padding", "equals"]
    entries: tuple[str, ...]
    operand: Any = None

    def __call__(self, flat: Mapping[str, Any]) -> float:
        if self.kind == "equals":
            value = flat.get(self.entries[0], ...)
            return float(value == self.operand)
        if self.kind == "product":
            return math.prod(float(size_of(flat.get(entry))) for entry in self.entries)
        size = size_of(flat.get(self.entries[0]))
        if size <= 0:
            return 0.0
        rest = (size if self.kind == "remainder" else -size) % self.operand
        return float(rest) / float(size)


Leaf = tuple[int, ...]
"""A penalty for each variant, from 0 to `MAX_PENALTY`."""


@dataclass(frozen=True)
class TreeSplit:
    feature: Feature
    threshold: float
    low: "TreeSplit | Leaf"
    """The branch for `feature <= threshold`."""
    high: "TreeSplit | Leaf"


@dataclass(frozen=True)
class Rule:
    keys: tuple[str, ...]
    """The keys that every workload has."""
    numbers: tuple[str, ...]
    """The keys whose values must be numbers."""
    configs: tuple[Config, ...]
    """The variants."""
    trees: tuple[TreeSplit | Leaf, ...]
    exact: tuple[tuple[Workload, int | None], ...] = ()
    """The tuned workloads for which the trees will not do. None means that no variant works."""
    constraints: tuple[str, ...] | None = ()
    """Expressions over knobs and entries. A division by zero makes one false.

    None means that they could not be written as expressions. `exact` then has all tuned workloads.
    """

    def choose(self, name: str, workload: Mapping[str, Any], valid: Valid | None = None) -> int:
        """The index of a workload's variant. `valid` stands in for unknown constraints."""
        entries = self._checked(name, workload)
        variant = self._exact.get(canonical(entries), -1)
        if variant is None:
            raise InputError(
                f"{name} has no variant for {show(entries)}: each failed there, or is forbidden. "
                "Ask for more variants, or see the records for why it failed."
            )
        if variant >= 0:
            return variant
        if self.constraints is not None:
            valid = self._allows
        elif valid is None:
            raise InputError(
                f"{name} was not tuned for {show(entries)}, and has a constraint that could not be "
                "recorded, so no variant is known to be valid there. Write the constraints that "
                "name a workload's entries as strings, such as 'MR <= m'."
            )
        for variant in self.ranking(entries):
            if valid(self.configs[variant], entries):
                return variant
        which = f" ({'; '.join(self.constraints)})" if self.constraints else ""
        count = len(self.configs)
        forbidden = f"all {count}" if count > 1 else f"its only one, {show(self.configs[0])}"
        raise InputError(
            f"{name} has no variant for {show(entries)}: the constraints{which} forbid "
            f"{forbidden}. Tune a workload like this one too, or ask for more variants."
        )

    def ranking(self, workload: Workload) -> list[int]:
        """The variants in the trees' order of preference, whatever the constraints say."""
        flat, totals = flatten(workload), [0] * len(self.configs)
        for node in self.trees:
            while isinstance(node, TreeSplit):
                node = node.low if node.feature(flat) <= node.threshold else node.high
            totals = [total + penalty for total, penalty in zip(totals, node, strict=True)]
        return sorted(range(len(totals)), key=totals.__getitem__)

    def _checked(self, name: str, workload: Mapping[str, Any]) -> Workload:
        if not isinstance(workload, Mapping):
            raise InputError(f"A workload of {name} is a dict of its entries, not {workload!r}.")
        known = f"Its workloads have {', '.join(self.keys) or 'no keys'}."
        for key in workload:
            if key not in self.keys:
                hint = did_you_mean(str(key), self.keys)
                raise InputError(f"{name} has no workload key {key!r}.{hint} {known}")
        if missing := [repr(key) for key in self.keys if key not in workload]:
            raise InputError(f"The workload for {name} lacks {', '.join(missing)}. {known}")
        entries: Workload = to_json(workload, f"The workload for {name}")
        for key in self.numbers:
            if not is_number(entries[key]):
                raise InputError(
                    f"{name} was tuned with numbers for {key!r}, not {entries[key]!r}."
                )
        return entries

    @functools.cached_property
    def _exact(self) -> dict[str, int | None]:
        return {canonical(workload): variant for workload, variant in self.exact}

    @functools.cached_property
    def _expressions(self) -> list[Expression]:
        return [Expression(text) for text in self.constraints or ()]

    def _allows(self, config: Config, workload: Workload) -> bool:
        values = workload | config
        return all(holds(expression, values) for expression in self._expressions)


def holds(constraint: Expression, values: Mapping[str, Any]) -> bool:
    try:
        return bool(constraint(values))
    except ZeroDivisionError:
        return False
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        named = show({name: values[name] for name in constraint.names if name in values})
        raise InputError(
            f"Constraint {constraint.text!r} failed at {named}: {type(error).__name__}: {error}"
        ) from None


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def size_of(value: Any) -> float:
    """An entry as a number, within the range in which products of a few sizes are finite."""
    return max(-_LARGEST_SIZE, min(value, _LARGEST_SIZE)) if is_number(value) else 0


def flatten(workload: Workload) -> dict[str, Any]:
    """The scalars of a workload. Those inside lists and dicts get names such as `shape[0]`."""
    return dict(pair for key, value in workload.items() for pair in _scalars(key, value))


def _scalars(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | dict):
        for index, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _scalars(f"{name}[{index!r}]", item)
    else:
        yield name, value


def splits(trees: Sequence[TreeSplit | Leaf]) -> Iterator[TreeSplit]:
    """Every split of these trees."""
    for node in trees:
        if isinstance(node, TreeSplit):
            yield node
            yield from splits((node.low, node.high))
