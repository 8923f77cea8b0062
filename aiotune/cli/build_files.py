"""Winners' knobs as a C header, a CMake file or a Make file, in which no value can act as code."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.core.kernel_source import macros
from aiotune.records.record import Record
from aiotune.tasks.c.builder import c_header

# Tokens that cannot reach past their own `#define`: no comment, splice, trigraph or open quote.
_C_TOKENS = re.compile(r"""(?:"[^"\\?]*"|'[^'\\?]'|/(?![/*])|\?(?!\?)|[^"'\\/?#])*+""")
_CMAKE_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
_MAKE_ESCAPES = {"$": "$$", "#": r"\#", "\\": r"\$()", "\n": "$(aiotune_newline)", "\r": "\r$()"}
_HEADING = "# The best configs, as tuned by aiotune.\n"


def header(winners: Sequence[Record]) -> Iterator[str]:
    """A kernel gets the macros that it was built with. Other text becomes a string literal."""
    for winner, config in _named_configs(winners):
        is_kernel = {"flags", "arguments"} <= winner.task_key.fingerprint.keys()

        def spell(text: str, is_kernel: bool = is_kernel) -> str:
            is_code = is_kernel and text.isprintable() and _C_TOKENS.fullmatch(text)
            return text if is_code else _c_string(text)

        yield c_header(winner.task_key.label, _with_texts(config, spell))


def cmake(winners: Sequence[Record]) -> Iterator[str]:
    yield _HEADING
    for name, text in _variables(winners):
        escaped = re.sub(r'[\\"$@\n\r\t]', lambda m: _CMAKE_ESCAPES.get(m[0], f"\\{m[0]}"), text)
        yield f'set({name} "{escaped}")\n'


def make(winners: Sequence[Record]) -> Iterator[str]:
    """`$()` expands to nothing. It keeps blanks at the ends, and a backslash from escaping."""
    yield _HEADING
    variables = dict(_variables(winners))
    if any("\n" in text for text in variables.values()):
        yield "define aiotune_newline\n\n\nendef\n"
    for name, text in variables.items():
        escaped = re.sub(r"[$#\\\n\r]", lambda match: _MAKE_ESCAPES[match[0]], text)
        yield f"{name} := {escaped if escaped == escaped.strip() else f'$(){escaped}$()'}\n"


def _variables(winners: Sequence[Record]) -> Iterator[tuple[str, str]]:
    for winner, config in _named_configs(winners):
        for name, text in macros(config):
            if "\0" in text:
                raise InputError(f"{winner.task_key.label}: {name} holds a null character.")
            yield name, text


def _named_configs(winners: Sequence[Record]) -> Iterator[tuple[Record, Config]]:
    """Each config under names that C, CMake and Make all take. Several tasks' get a prefix."""
    taken: dict[str, str] = {}
    for winner in winners:
        task = winner.task_key.name
        prefix = f"{task}_" if len(winners) > 1 else ""
        config: Config = {}
        for knob, value in winner.trial.config.items():
            named = {_identifier(prefix + knob): _with_plain_keys(value)}
            for name, _ in macros(named):
                if name in taken:
                    raise InputError(
                        f"{taken[name]} and {knob} of {task} would both be written as {name}. "
                        "Rename one, or export one task with --task."
                    )
                taken[name] = f"{knob} of {task}"
            config |= named
        yield winner, config


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)


def _with_plain_keys(value: Any) -> Any:
    """The keys of a dict become parts of names."""
    if isinstance(value, dict):
        keys = [re.sub(r"\W", "_", key, flags=re.ASCII) for key in value]
        if len(set(keys)) < len(keys):
            raise InputError(f"Two keys of {value} would be written as one name. Rename one.")
        return dict(zip(keys, map(_with_plain_keys, value.values()), strict=True))
    return [*map(_with_plain_keys, value)] if isinstance(value, list) else value


def _with_texts(value: Any, spell: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(item, spell) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, spell) for item in value]
    return spell(value) if isinstance(value, str) else value


def _c_string(text: str) -> str:
    """Octal escapes have three digits, so none runs into the next character."""
    data = text.encode(errors="surrogateescape")
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], data)
    return f'"{escaped.decode()}"'


WRITERS = {"header": header, "cmake": cmake, "make": make}
