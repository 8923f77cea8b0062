"""Lists of symbols that answer in one term what a plain list would ask of each pair of items."""

import itertools
from collections.abc import Iterable
from typing import Any

from aiotune.space.solver.layout import code_of
from aiotune.space.solver.symbol import Symbol
from aiotune.space.solver.term import Term, constant


class Order(list[Any]):
    """A permutation's items."""

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__(items)
        self._given = list(self)

    def index(self, item: Any, *bounds: Any) -> Any:
        if bounds or type(item) not in (int, str) or not self._is_intact():
            return super().index(item, *bounds)
        cells = [symbol.term.payload for symbol in self]
        codes = [code for code in cells[0].domain.codes if cells[0].value(code) == item]
        if len(codes) != 1:
            return super().index(item)
        return self[0].path.build("place", constant(codes[0]), *map(code_of, cells))

    def _is_intact(self) -> bool:
        same = list(map(id, self)) == list(map(id, self._given))
        return same and all(type(item) is Symbol for item in self)


class _Sorted(list[Any]):
    def __init__(self, symbols: list[Symbol]) -> None:
        path, whole = symbols[0].path, Term("sorted", [symbol.term for symbol in symbols])
        super().__init__(path.build("item", whole, constant(at)) for at in range(len(symbols)))
        self._symbols, self._given = symbols, list(self)

    def __eq__(self, other: object) -> bool:
        pairs = (self, self._given), (other, self._symbols)
        if all(
            isinstance(now, list) and [*map(id, now)] == [*map(id, then)] for now, then in pairs
        ):
            return all(left <= right for left, right in itertools.pairwise(self._symbols))
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def sort(items: Iterable[Any], **keywords: Any) -> list[Any]:
    """Stands in for `sorted`, which would fork once for each order of the items."""
    items = list(items)
    if keywords or len(items) < 4 or any(type(item) is not Symbol for item in items):
        return sorted(items, **keywords)
    return _Sorted(items)
