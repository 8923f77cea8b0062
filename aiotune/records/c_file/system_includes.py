"""Moves a source's system headers to the top of the file, where no variant's macros reach them.

The directives that lead up to each `#include` go with it, so that a header is still read under
its own `#if`, and after settings such as `_GNU_SOURCE`.
"""

import re
from collections.abc import Iterator, Mapping

from aiotune.records.c_file.source_lines import (
    CONDITIONS,
    WORD,
    Line,
    nesting,
    text_of,
    without_comments,
)

_KEPT = (*CONDITIONS, "else", "endif", "define", "undef", "include")
_READ_ANEW = ("<assert.h>", "<cassert>")  # They follow NDEBUG as it is at each `#include`.
_OPENS_C_LINKAGE = re.compile(r'extern\s*"C"\s*\{\s*$')


def without_system_includes(lines: list[Line]) -> str:
    return text_of(
        line for line in lines if line.keyword != "include" or line.operand in _READ_ANEW
    )


def system_includes(lines: list[Line], knobs: Mapping[str, str]) -> str:
    """The directives that include a variant's system headers, and leave no macro of its own."""
    last = max((at for at, line in enumerate(lines) if line.keyword == "include"), default=-1)
    leading = lines[: last + 1]
    tested = _tested_names(leading)
    knobs = {name: text for name, text in knobs.items() if name in tested}
    opening = [f"#define {name} {text}\n" for name, text in knobs.items()]
    closing = dict.fromkeys(f"#undef {name}\n" for name in knobs)
    body, depth, has_c_linkage = list[str](), 0, False
    for line in leading:
        depth += nesting(line)
        if not line.keyword and (code := without_comments(line.text).strip()):
            has_c_linkage = bool(_OPENS_C_LINKAGE.search(code))
        elif line.keyword == "include":
            body += _include(line, knobs, has_c_linkage=has_c_linkage)
        elif line.keyword in _KEPT:
            body.append(line.text)
        if line.keyword == "define" and not depth:
            closing[f"#undef {line.name}\n"] = None
        elif line.keyword == "define":  # If its branch is not taken, the macro may be a header's.
            mark = f"AIOTUNE_OWN_{line.name}"
            body.append(f"#define {mark}\n")
            closing[f"#ifdef {mark}\n#undef {mark}\n#undef {line.name}\n#endif\n"] = None
    return "".join([*opening, *body, "#endif\n" * depth, *closing])


def _include(line: Line, knobs: Mapping[str, str], *, has_c_linkage: bool) -> Iterator[str]:
    yield from (f'#pragma push_macro("{name}")\n#undef {name}\n' for name in knobs)
    if has_c_linkage:
        yield f'#ifdef __cplusplus\nextern "C" {{\n#endif\n{line.text}'
        yield "#ifdef __cplusplus\n}\n#endif\n"
    else:
        yield line.text
    yield from (f'#pragma pop_macro("{name}")\n' for name in knobs)


def _tested_names(lines: list[Line]) -> set[str]:
    """The macros that conditions read, directly or through other macros."""
    conditions = (line.operand for line in lines if line.keyword in CONDITIONS)
    names, count = {*WORD.findall(" ".join(conditions))}, 0
    while len(names) > count:
        count = len(names)
        bodies = (line.operand for line in lines if line.keyword == "define" and line.name in names)
        names |= {*WORD.findall(" ".join(bodies))}
    return names
