"""Reads the file-scope declarations of C or C++ code: the names that they define."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from aiotune.records.c_file.source_lines import WORD

_TOKEN = re.compile(
    r"""R"(\w*)\((?s:.*?)\)\1"|"(?:\\.|[^"\\\n])*"|\.?\d(?:[eEpP][-+]|'?[\w.])*"""
    r"""|'(?:\\.|[^'\\\n])*'|\w+|::|->|\.\.\.|&&|\S"""
)
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_TAGS = ("struct", "union", "enum", "class")
_ANNOTATIONS = {"__attribute__", "__attribute", "__declspec", "_Alignas", "alignas", "_Pragma"}
_ANNOTATIONS |= {"asm", "__asm", "__asm__", "_Static_assert", "static_assert"}
_TYPE_OPERATORS = {"typeof", "__typeof", "__typeof__", "decltype", "_Atomic", "_BitInt"}
_QUALIFIERS = {"const", "volatile", "restrict", "__restrict", "__restrict__", "register"}
_KEYWORDS = {"void", "char", "short", "int", "long", "float", "double", "signed", "unsigned"}
_KEYWORDS |= {"bool", "_Bool", "_Complex", "__int128", "__extension__", "operator", *_TAGS}
_KEYWORDS |= _QUALIFIERS


@dataclass(eq=False)
class Group:
    """What is between a pair of brackets."""

    bracket: str
    items: list["Item"] = field(default_factory=list)


Item = str | Group


@dataclass
class Definition:
    """A function's definition, without its body."""

    name: str
    scopes: tuple[str, ...]
    """The namespaces and classes that it is in."""
    items: list[Item]
    parameters: Group


@dataclass
class Declarations:
    objects: set[str] = field(default_factory=set)
    """The functions and variables that are defined outside any namespace."""
    types: set[str] = field(default_factory=set)
    """The typedefs, tags and enumerators."""
    c_linkage: set[str] = field(default_factory=set)
    """The names that are declared `extern "C"`."""
    namespaces: set[str] = field(default_factory=set)
    functions: list[Definition] = field(default_factory=list)


def parse(code: str) -> list[Item]:
    stack = [Group("")]
    for match in _TOKEN.finditer(code):
        if (token := match[0]) in _CLOSING:
            stack[-1].items.append(group := Group(token))
            stack.append(group)
        elif token not in _CLOSING.values():
            stack[-1].items.append(token)
        elif len(stack) > 1:
            stack.pop()
    return stack[0].items


def spell(items: Sequence[Item]) -> str:
    words = [
        item if isinstance(item, str) else item.bracket + spell(item.items) + _CLOSING[item.bracket]
        for item in items
    ]
    text = ""
    for word in words:
        joined = not text or text.endswith(("*", "::", "<")) or word[0] in ",([<>"
        text += word if joined else f" {word}"
    return text


def declarations(code: str) -> Declarations:
    """`code` has no comments or directives. Names that macros would make are left out."""
    found = Declarations()
    _read_scope(parse(code), found, (), has_c_linkage=False)
    return found


def _read_scope(
    items: list[Item], found: Declarations, scopes: tuple[str, ...], *, has_c_linkage: bool
) -> None:
    pending: list[Item] = []
    for item in items:
        if item == ";":
            _read_declaration(pending, found, scopes, has_c_linkage, has_body=False)
            pending = []
            continue
        head = plain(pending) if _is(item, "{") else []
        if not isinstance(item, Group) or not head:
            pending.append(item)
            continue
        if head[0] == "extern" and head[1:] in (['"C"'], ['"C++"']):
            _read_scope(item.items, found, scopes, has_c_linkage=head[1] == '"C"')
        elif head[0] == "namespace" or head[:2] == ["inline", "namespace"]:
            names = [word for word in head[head.index("namespace") + 1 :] if _is_name(word)]
            found.namespaces.update(map(str, names))
            _read_scope(item.items, found, (*scopes, *map(str, names)), has_c_linkage=has_c_linkage)
        elif _starts_body(without_template(head)[1]):
            _read_declaration(pending, found, scopes, has_c_linkage, has_body=True)
        else:
            pending.append(item)
            continue
        pending = []


def _starts_body(head: list[Item]) -> bool:
    if "operator" in head:
        return True
    return "=" not in head and "typedef" not in head and any(_is(item, "(") for item in head)


def _read_declaration(
    items: list[Item],
    found: Declarations,
    scopes: tuple[str, ...],
    has_c_linkage: bool,
    *,
    has_body: bool,
) -> None:
    words = without_template(plain(items))[1]
    if not words or words[0] == "using":
        return
    for tag, body in _tagged(words):
        if not scopes:
            found.types.update(_type_names(words))
        _read_scope(body.items, found, (*scopes, tag), has_c_linkage=False)
    is_extern = "extern" in words
    for part in [words] if has_body else split_at_commas(words):
        name, parameters = declared_name(before(part, "="))
        if name is None:
            continue
        if has_c_linkage or words[:2] == ["extern", '"C"']:
            found.c_linkage.add(name)
        if has_body and parameters:
            found.functions.append(Definition(name, scopes, items, parameters))
        is_defined = "=" in part or (parameters is None and not is_extern)
        if not scopes and "typedef" in words:
            found.types.add(name)
        elif not scopes and (has_body or is_defined or "static" in words):
            found.objects.add(name)


def _tagged(items: list[Item]) -> Iterator[tuple[str, Group]]:
    """The tag, or else the keyword, and the body of each struct, union, enum or class."""
    for at, item in enumerate(items):
        if item in _TAGS:
            head: list[str] = []
            for later in items[at + 1 :]:
                if isinstance(later, Group) or later in ("=", ";", ","):
                    if isinstance(later, Group) and later.bracket == "{":
                        yield head[0] if head and _is_name(head[0]) else str(item), later
                    break
                head.append(later)


def _type_names(items: list[Item]) -> Iterator[str]:
    """In C, the tags and enumerators inside a struct have file scope too."""
    for tag, body in _tagged(items):
        if tag not in _TAGS:
            yield tag
        members = plain(body.items)
        keywords = [item for item in items[: items.index(body)] if item in _TAGS]
        if keywords[-1] == "enum":
            firsts = (part[0] for part in split_at_commas(members, angles=False) if part)
            yield from (str(first) for first in firsts if _is_name(first))
        else:
            yield from _type_names(members)


def declared_name(declarator: list[Item]) -> tuple[str | None, Group | None]:
    """The name that one declarator declares, and its parameters if it is a function's."""
    items = [item for item in _without_angles(declarator) if not _is(item, "[")]
    for at, item in enumerate(items):
        if not isinstance(item, Group) or item.bracket != "(":
            continue
        if item.items[:1] in (["*"], ["&"]):
            return declared_name(plain(item.items))
        following = items[at + 1] if at + 1 < len(items) else None
        if isinstance(following, Group) and following.bracket == "(":  # As in `int (name)(void)`.
            is_name = len(item.items) == 1 and _is_name(item.items[0])
            return (str(item.items[0]), following) if is_name else (None, None)
        return (str(items[at - 1]), item) if at > 1 and _is_name(items[at - 1]) else (None, None)
    is_tag = len(items) > 1 and items[-2] in _TAGS
    return (str(items[-1]) if items and _is_name(items[-1]) and not is_tag else None), None


def parameter_name(parameter: list[Item]) -> str | None:
    """As `declared_name`, where the name may be left out."""
    words = plain(parameter)
    name = declared_name(words)[0]
    specifiers = [word for word in _without_angles(words) if word not in _QUALIFIERS]
    if name in specifiers:
        place = len(specifiers) - 1 - specifiers[::-1].index(name)
        return name if place and specifiers[place - 1] != "::" else None
    return name


def plain(items: Sequence[Item]) -> list[Item]:
    """`items` less attributes, and with the operands of `typeof` left out."""
    kept: list[Item] = []
    for item in items:
        if _is(item, "(") and kept and kept[-1] in _ANNOTATIONS:
            kept.pop()
        elif _is(item, "(") and kept and kept[-1] in _TYPE_OPERATORS:
            kept[-1] = "int"
        elif not is_attribute_list(item):
            kept.append(item)
    return kept


def is_attribute_list(item: Item) -> bool:
    """Whether it is `[[...]]`."""
    return (
        isinstance(item, Group) and item.bracket == "[" and any(_is(i, "[") for i in item.items[:1])
    )


def without_template(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """What is in the brackets of a leading `template <...>`, and what follows them."""
    if items[:2] == ["template", "<"]:
        depth = 0
        for at, item in enumerate(items):
            depth += (item == "<") - (item == ">")
            if at and not depth:
                return items[2:at], items[at + 1 :]
    return [], items


def split_at_commas(items: Sequence[Item], *, angles: bool = True) -> list[list[Item]]:
    """Split at commas, but for those in a template's arguments. An initialiser has no template."""
    parts: list[list[Item]] = [[]]
    depth, is_initialiser = 0, False
    for item in items:
        is_initialiser |= item == "=" and not depth
        if angles and not is_initialiser:
            depth += (item == "<") - (item == ">")
        if item == "," and depth <= 0:
            parts.append([])
            is_initialiser = False
        else:
            parts[-1].append(item)
    return parts


def before(items: list[Item], token: str) -> list[Item]:
    return items[: items.index(token)] if token in items else items


def _without_angles(items: list[Item]) -> list[Item]:
    kept, depth = [], 0
    for item in items:
        depth += item == "<"
        if not depth:
            kept.append(item)
        depth -= item == ">" and depth > 0
    return kept


def _is(item: Item, bracket: str) -> bool:
    return isinstance(item, Group) and item.bracket == bracket


def _is_name(item: Item) -> bool:
    return isinstance(item, str) and bool(WORD.fullmatch(item)) and item not in _KEYWORDS
