"""Finds the parameter of a C function that holds each entry of its workloads."""

import re
from collections.abc import Sequence

from aiotune.core.entry_match import match_entries
from aiotune.core.errors import InputError
from aiotune.core.kernel_source import KernelSource
from aiotune.records.c_file.signature import Signature
from aiotune.records.dispatch_rule import Rule, Workload, flatten
from aiotune.space.expression import Expression


def entry_parameters(
    rule: Rule, workloads: Sequence[Workload], source: KernelSource, signature: Signature
) -> dict[str, str]:
    """The parameters' names by flattened entry. An entry that is left out has one value."""
    flat = [*map(flatten, workloads)]
    entries = [*dict.fromkeys(entry for workload in flat for entry in workload)]
    parameters = signature.parameters
    known = [(flatten(workload), numbers) for workload, numbers in source.arguments]
    known = [pair for pair in known if len(pair[1]) == len(parameters)]
    names = {at: item.name for at, item in enumerate(parameters) if item.value_type}
    numeric = [e for e in entries if all(isinstance(w.get(e), int | float) for w in flat)]
    places = match_entries(
        {entry: [workload.get(entry) for workload, _ in known] for entry in numeric},
        {at: [numbers[at] for _, numbers in known] for at in names},
        names,
    )
    constrained = {name for text in rule.constraints or () for name in Expression(text).names}
    found = {}
    for entry in entries:
        varies = any(workload.get(entry, ...) != flat[0].get(entry, ...) for workload in flat)
        if entry in places:
            name = names[places[entry]]
            # An entry with one value may equal an argument by chance, as `threads` and `alpha` may.
            is_named = name.casefold() == entry.casefold()
            if varies or is_named or re.split(r"\[", entry)[0] in constrained:
                found[entry] = name
        elif varies:
            raise InputError(_why_unknown(entry, entry in numeric, signature, bool(known)))
    return found


def _why_unknown(entry: str, is_numeric: bool, signature: Signature, has_arguments: bool) -> str:
    start = f"the entry {entry!r} cannot be known from the arguments of `{signature.text}`"
    if not is_numeric:
        return (
            f"{start}, as it is not a number in every workload. Make it a number that the function "
            "takes as an argument, or tune each of its values as a task with its own name and "
            "write a file for each. A .json file can hold the dispatcher as it is."
        )
    cause = "no argument equalled it in every workload" if has_arguments else "none has its name"
    return (
        f"{start}: {cause}. Pass it as an argument, or describe workloads by those that there are."
    )
