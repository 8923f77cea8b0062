"""Tells which argument of a call holds each entry of its workload."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

Place = TypeVar("Place", bound=Hashable)


def match_entries(
    entries: Mapping[str, Sequence[Any]],
    arguments: Mapping[Place, Sequence[Any]],
    names: Mapping[Place, str],
) -> dict[str, Place]:
    """The place of each entry that has one. Each sequence has a value for each known workload.

    A place must equal its entry in all of those workloads. Of several, the one with the entry's
    name is taken, or else the first that no other entry has. With no workloads, only names count.

    >>> match_entries({"m": [2, 3], "n": [4, 4]}, {0: [4, 4], 1: [2, 3]}, {0: "n", 1: "rows"})
    {'n': 0, 'm': 1}
    """
    equal = {
        entry: [place for place, column in arguments.items() if [*column] == [*values]]
        for entry, values in entries.items()
    }
    found: dict[str, Place] = {}
    for spelling in (str, str.casefold):
        for entry, places in equal.items():
            named = [place for place in places if spelling(names.get(place, "")) == spelling(entry)]
            if named and entry not in found:
                found[entry] = named[0]
    for entry, places in equal.items():
        if places and entries[entry] and entry not in found:
            found[entry] = next((p for p in places if p not in found.values()), places[0])
    return found
