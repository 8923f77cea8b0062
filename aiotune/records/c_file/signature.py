"""The kernel's own signature, as the dispatcher repeats it."""

from collections.abc import Mapping
from dataclasses import dataclass

from aiotune.core.errors import InputError
from aiotune.records.c_file import declarations as syntax
from aiotune.records.c_file.declarations import Declarations, Definition, Group, Item

_DROPPED = {"static", "extern", '"C"', "inline", "__inline", "__inline__", "constexpr"}
_EXPORTS = ("visibility", "dllexport")


@dataclass(frozen=True)
class Parameter:
    name: str
    value_type: str | None
    """The parameter's type, unless it is written as a pointer or an array."""


@dataclass(frozen=True)
class Signature:
    name: str
    namespaces: tuple[str, ...]
    text: str
    """The declaration, with a name for each parameter and no storage class."""
    parameters: list[Parameter]
    result_type: str | None
    """As a parameter's `value_type`."""
    has_c_linkage: bool


def signature_of(found: Declarations, function: str) -> Signature:
    """`function` is as the task names it, with any macros in it expanded."""
    path = syntax.parse(function)
    arguments: list[Item] = []
    if path[-1:] == [">"]:
        scope_end = max(
            (at for at in range(1, len(path)) if path[at - 1 : at + 1] == [">", "::"]), default=0
        )
        start = path.index("<", scope_end)
        path, arguments = path[:start], path[start + 1 : -1]
    *scopes, name = [str(item) for item in syntax.before(path, "<") if item != "::"] or [""]
    if "<" in path:  # It is a member of a class template.
        scopes, name = [*scopes, name], str(path[-1])
    named = [candidate for candidate in found.functions if candidate.name == name]
    if not named:
        raise InputError(f"its source has no definition of {function} to take the signature from.")
    definition = next((item for item in named if [*item.scopes] == scopes), named[-1])
    items, parameters = _declaration(definition, arguments)
    result = syntax.plain(syntax.before(items, name))
    return Signature(
        name,
        tuple(scope for scope in scopes if scope in found.namespaces),
        syntax.spell(items),
        parameters,
        _value_type(result) if name in items else None,
        name in found.c_linkage,
    )


def _declaration(function: Definition, arguments: list[Item]) -> tuple[list[Item], list[Parameter]]:
    template, items = syntax.without_template(function.items)
    given = syntax.split_at_commas(arguments) if arguments else []
    values: dict[str, list[Item]] = {}
    for at, part in enumerate(syntax.split_at_commas(template) if template else []):
        declared = syntax.before(part, "=")
        values[str(declared[-1])] = given[at] if at < len(given) else part[len(declared) + 1 :]
    parameters: list[Parameter] = []
    listed = Group("(")
    for at, part in enumerate(syntax.split_at_commas(function.parameters.items)):
        if (part := syntax.before(part, "=")) in ([], ["void"]):
            continue
        if "..." in part:
            raise InputError(f"{function.name} takes a variable number of arguments.")
        if (name := syntax.parameter_name(part)) is None:
            name = f"aiotune_argument_{at}"
            place = next((i for i, item in enumerate(part) if _is_array(item)), len(part))
            part = [*part[:place], name, *part[place:]]
        part = _substituted(part, values, {})
        words = syntax.plain(part)
        parameters.append(Parameter(name, _value_type(words[:-1]) if words[-1] == name else None))
        listed.items += [",", *part] if listed.items else part
    listed.items = listed.items or ["void"]
    items = _substituted(_without_storage(items), values, {function.parameters: listed})
    while function.name in items and items[(place := items.index(function.name)) - 1] == "::":
        del items[place - 2 : place]
    return items, parameters


def _without_storage(items: list[Item]) -> list[Item]:
    """Of the attributes, only those that export the function stay."""
    kept: list[Item] = []
    for item in items:
        if kept and kept[-1] in ("__attribute__", "__declspec") and isinstance(item, Group):
            exports = any(word in syntax.spell([item]) for word in _EXPORTS)
            kept = [*kept, item] if exports else kept[:-1]
        elif item not in _DROPPED and not syntax.is_attribute_list(item):
            kept.append(item)
    return kept


def _substituted(
    items: list[Item], values: Mapping[str, list[Item]], groups: Mapping[Group, Group]
) -> list[Item]:
    changed: list[Item] = []
    for item in items:
        if isinstance(item, str):
            changed += values.get(item, [item])
        else:
            inner = _substituted(item.items, values, groups)
            changed.append(groups.get(item) or Group(item.bracket, inner))
    return changed


def _value_type(words: list[Item]) -> str | None:
    return None if "*" in words else syntax.spell([word for word in words if word != "register"])


def _is_array(item: Item) -> bool:
    return isinstance(item, Group) and item.bracket == "[" and not syntax.is_attribute_list(item)
