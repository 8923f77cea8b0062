"""Dispatchers as a JSON file to ship with a program. docs/records.md has the format."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from aiotune.core import textfile
from aiotune.core.errors import InputError
from aiotune.records.dispatch import Dispatch, Loss
from aiotune.records.dispatch_rule import MAX_PENALTY, Feature, Leaf, Rule, TreeSplit, is_number
from aiotune.records.log import DISPATCH_MARK
from aiotune.space.expression import Expression

VERSION = 1

_MAX_FACTORS, _MAX_TILE = 8, 1 << 31


def write(dispatchers: Iterable[Dispatch]) -> Iterator[str]:
    """One variant, tree or workload a line, for a readable diff."""
    yield f'{{"{DISPATCH_MARK}": ['
    for number, dispatch in enumerate(dispatchers):
        rule = dispatch.rule
        fields: dict[str, Any] = {
            "name": dispatch.name,
            "device": dispatch.device,
            "keys": rule.keys,
            "numbers": rule.numbers,
            "constraints": rule.constraints,
            "loss": vars(dispatch.loss),
        }
        fields |= {"keeps_state": True} if dispatch.keeps_state else {}
        lists: dict[str, Iterable[Any]] = {
            "configs": rule.configs,
            "trees": map(_node_json, rule.trees),
            "exact": rule.exact,
            "unchecked": dispatch.unchecked,
        }
        lines = [f'"{key}": {json.dumps(value)}' for key, value in fields.items()]
        for key, items in lists.items():
            rows = ",".join(f"\n    {json.dumps(item)}" for item in items)
            lines.append(f'"{key}": [{rows}]')
        yield f"{',' if number else ''}{{\n  " + ",\n  ".join(lines) + "\n}"
    yield f'], "version": {VERSION}}}\n'


def _node_json(node: TreeSplit | Leaf) -> Any:
    if not isinstance(node, TreeSplit):
        return node
    feature = node.feature
    fields: dict[str, Any] = {"kind": feature.kind, "of": feature.entries}
    if feature.kind != "product":
        fields["operand"] = feature.operand
    branches = {"low": _node_json(node.low), "high": _node_json(node.high)}
    return fields | {"threshold": node.threshold} | branches


def read(path: Path) -> list[Dispatch]:
    """Any damage is an error, since a program must not quietly get another config."""
    document = textfile.parse_json(textfile.read_text(path), path)
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > VERSION:
        raise InputError(
            f"{path} is in dispatch format {version}, but this aiotune reads up to format "
            f"{VERSION}. Upgrade aiotune."
        )
    if type(version) is not int or not isinstance(document.get(DISPATCH_MARK), list):
        raise InputError(f"{path} needs a 'version', and a list {DISPATCH_MARK!r}.")
    found = []
    for number, fields in enumerate(document[DISPATCH_MARK], 1):
        try:
            found.append(_dispatch(fields))
        except ValueError as error:
            raise InputError(f"{path}, dispatcher {number}: {error}") from None
    return found


def _dispatch(fields: Any) -> Dispatch:
    keys, configs = _list(fields, "keys", str), _list(fields, "configs", dict)
    numbers = _list(fields, "numbers", str)
    _require(len(configs) > 0, "configs")
    _require(set(numbers) <= set(keys), "numbers")
    constraints = None
    if _field(fields, "constraints", list | None) is not None:
        constraints = _list(fields, "constraints", str)
        known = set(configs[0]).intersection(*configs).union(keys)
        for text in constraints:
            if unknown := set(Expression(text).names) - known:
                raise ValueError(f"its constraint {text!r} uses {min(unknown)!r}, which it lacks.")
    exact = []
    for pair in _list(fields, "exact", list):
        _require(len(pair) == 2 and isinstance(pair[0], dict), "exact")
        workload, variant = pair
        is_variant = variant is None or (type(variant) is int and 0 <= variant < len(configs))
        _require(is_variant and workload.keys() == set(keys), "exact")
        exact.append((workload, variant))
    trees = tuple(_node(tree, len(configs)) for tree in _list(fields, "trees", dict | list))
    losses = _field(fields, "loss", dict)
    dispatch = Dispatch(
        _field(fields, "name", str),
        Rule(keys, numbers, configs, trees, tuple(exact), constraints),
        Loss(*(_field(losses, key, int | float | None) for key in Loss.__dataclass_fields__)),
        _field(fields, "device", str),
        unchecked=_list(fields, "unchecked", dict),
    )
    dispatch.keeps_state = "keeps_state" in fields and _field(fields, "keeps_state", bool)
    return dispatch


def _node(fields: Any, variants: int) -> TreeSplit | Leaf:
    """`parse_json` has bounded the depth."""
    if isinstance(fields, list):
        are_penalties = all(type(item) is int and 0 <= item <= MAX_PENALTY for item in fields)
        _require(are_penalties and len(fields) == variants, "trees")
        return tuple(fields)
    kind, entries = _field(fields, "kind", str), _list(fields, "of", str)
    operand, threshold = fields.get("operand"), fields.get("threshold")
    _require(kind in ("product", "remainder", "padding", "equals"), "kind")
    _require(1 <= len(entries) <= (_MAX_FACTORS if kind == "product" else 1), "of")
    is_tile = type(operand) is int and 0 < operand <= _MAX_TILE
    _require(is_tile or kind in ("product", "equals"), "operand")
    _require(not isinstance(operand, list | dict), "operand")
    _require(is_number(threshold) and abs(threshold) < math.inf, "threshold")
    low, high = (_node(_field(fields, side, dict | list), variants) for side in ("low", "high"))
    return TreeSplit(Feature(kind, entries, operand), threshold, low, high)


def _field(fields: Any, name: str, kind: Any) -> Any:
    if not isinstance(fields, dict) or name not in fields:
        raise ValueError(f"its {name!r} is missing.")
    _require(isinstance(fields[name], kind), name)
    return fields[name]


def _list(fields: Any, name: str, kind: Any) -> tuple[Any, ...]:
    items = _field(fields, name, list)
    _require(all(isinstance(item, kind) for item in items), name)
    return tuple(items)


def _require(is_right: bool, name: str) -> None:
    if not is_right:
        raise ValueError(f"its {name!r} is wrong.")
