"""Writes a source once for each variant, so that the copies can share one file.

Each copy is the user's own text, between lines that define its knobs and remove its macros again.
In C, further macros give a prefix to every name that it defines. In C++ it goes in a namespace.
The last copy's types keep their names, since the dispatcher's signature may use them.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.core.kernel_source import IMPLEMENTATION, KernelSource, macros, own_knobs
from aiotune.records.c_file.compiler import Compiler
from aiotune.records.c_file.declarations import Declarations, declarations
from aiotune.records.c_file.signature import Signature, signature_of
from aiotune.records.c_file.source_lines import (
    CONDITIONS,
    WORD,
    Line,
    source_lines,
    text_of,
    without_comments,
)
from aiotune.records.c_file.system_includes import system_includes, without_system_includes

_START, _FUNCTION = "aiotune_source_starts", "aiotune_function_is"
_COMPUTED = re.compile(r"aiotune_include\s+(\d+)(.*?)aiotune_end", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_LINE_MARKER = re.compile(r"^(# \d+ .*)?\n", re.MULTILINE)
_STRING = re.compile(r'"(?:\\.|[^"\\\n])*"')
_DEFINED = re.compile(r"^#define (\w+)", re.MULTILINE)
_FILE = re.compile(r'^# \d+ "([^<].*)"', re.MULTILINE)
_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:el)?if(?:\\\n|.)*", re.MULTILINE)
_CODE_OPTIONS = re.compile(r"GCC\s+(target|optimize)")
_ONLY_GCC = "#ifndef __clang__\n#pragma GCC {}\n#endif\n"


@dataclass
class Variant:
    source: KernelSource
    knobs: dict[str, str]
    """The macros of its config."""
    lines: list[Line]
    includes: str
    headers: str
    """The variant's system headers, preprocessed."""
    code: str
    """The variant's own code, preprocessed. Its `#define` and `#pragma` lines remain."""
    defined: Declarations
    signature: Signature


def read_variant(source: KernelSource, config: Config, compiler: Compiler) -> Variant:
    if source.rivals:
        source, config = source.rivals[config[IMPLEMENTATION]], own_knobs(config)
    knobs = dict(macros(config))
    for name, text in knobs.items():
        if not name.isidentifier() or not text.isprintable() or text.rstrip().endswith("\\"):
            raise InputError(f"{name}={text!r} cannot be written as a #define.")
    computed: dict[int, str] = {}
    while True:
        lines = source_lines(source, computed)
        includes = system_includes(lines, knobs)
        marked = [
            Line(f"aiotune_include {line.operand} aiotune_end\n")
            if line.keyword == "computed"
            else line
            for line in lines
        ]
        defines = "".join(f"#undef {name}\n#define {name} {text}\n" for name, text in knobs.items())
        parts = *source.settings, includes, _START, defines, without_system_includes(marked)
        output, errors = compiler.preprocess("\n".join([*parts, _FUNCTION, source.function, ""]))
        headers, _, own = output.partition(_START)
        if not (match := _COMPUTED.search(own)):
            break
        computed[int(match[1])] = match[2].strip() or '""'
    if errors:
        raise InputError(
            f"its source cannot be preprocessed here:\n{shorten(errors.strip(), 2000)}"
        )
    code, _, function = own.partition(_FUNCTION)
    defined = declarations(_DIRECTIVE.sub("", code))
    signature = signature_of(defined, _DIRECTIVE.sub("", function).strip())
    code = _LINE_MARKER.sub("", code)
    return Variant(source, knobs, lines, includes, headers, code, defined, signature)


class VariantWriter:
    def __init__(
        self, source: KernelSource, variants: Sequence[Variant], compiler: Compiler, name: str
    ) -> None:
        """`name` is the dispatcher's."""
        self._source, self._variants, self._compiler = source, variants, compiler
        headers = "\n".join({variant.headers for variant in variants})
        self._system_words = {*WORD.findall(headers)}
        self._system_macros = {*_DEFINED.findall(headers)}
        self._header_files = {*_FILE.findall(headers)}
        self._name = name
        self._overloaded = self._system_overloads() if source.cplusplus else []

    def opening(self) -> str:
        """The macros of the flags, and the system headers of all variants."""
        includes = dict.fromkeys(variant.includes for variant in self._variants)
        settings = [*self._source.settings, *self._knobs_for_headers()]
        return "".join([*(f"{line}\n" for line in settings), *includes])

    def function_of(self, index: int) -> str:
        """The name of a variant's kernel, or in C++ of a pointer to it."""
        prefix = self._prefix(index)
        return f"{prefix}_kernel" if self._source.cplusplus else prefix

    def type_in(self, index: int, spelling: str) -> str:
        """A type that a variant's C code spells so, as the rest of the file must spell it."""
        names = self._new_names(index)
        return WORD.sub(lambda match: names.get(match[0], match[0]), spelling)

    def write(self, index: int) -> str:
        """If macros paste a renamed word into other names, they are expanded before renaming."""
        variant = self._variants[index]
        text = self._copy(index, without_system_includes(variant.lines))
        if any(line.keyword == "define" and "##" in line.operand for line in variant.lines):
            output = self._compiler.preprocess(f"{self.opening()}{_START}\n{text}")[0]
            prefix = self._prefix(index)
            own = {*self._new_names(index).values(), self.function_of(index), f"{prefix}_scope"}
            if any(prefix in word for word in _words(output.partition(_START)[2]) - own):
                return self._copy(index, variant.code)
        return text

    def _copy(self, index: int, code: str) -> str:
        variant, names = self._variants[index], self._new_names(index)
        # A function in one branch of an `#if` may be a macro in another.
        for name in names.keys() & _own_macros(variant):
            code = re.sub(rf"(?m)^(?=[ \t]*#[ \t]*define[ \t]+{name}\b)", f"#undef {name}\n", code)
        if self._source.cplusplus:
            code = self._in_namespace(index, code, names)
        if any(_CODE_OPTIONS.search(line.operand) for line in variant.lines):
            code = _ONLY_GCC.format("push_options") + code + _ONLY_GCC.format("pop_options")
        defines = names | variant.knobs
        touched = [*dict.fromkeys([*defines, *_own_macros(variant)])]
        saved = [name for name in touched if name in self._system_macros]
        return "".join(
            [
                *(f'#pragma push_macro("{name}")\n' for name in saved),
                *(f"#undef {name}\n" for name in saved if name in defines),
                *(f"#define {name} {text}".rstrip() + "\n" for name, text in defines.items()),
                f"\n{code}\n",
                *(f"#undef {name}\n" for name in touched),
                *(f'#pragma pop_macro("{name}")\n' for name in saved),
            ]
        )

    def _prefix(self, index: int) -> str:
        return f"{self._name}_variant_{index}"

    def _new_names(self, index: int) -> dict[str, str]:
        variant, is_last = self._variants[index], index == len(self._variants) - 1
        defined, kernel = variant.defined, variant.signature.name
        if self._source.cplusplus:  # A namespace does not tell `extern "C"` names apart.
            bodies = defined.objects | {function.name for function in defined.functions}
            names = (defined.c_linkage & bodies) | (
                {kernel, *bodies & {self._name}} if is_last else set()
            )
        else:
            other = self._in_other_branches(variant)
            names = defined.objects | (other.objects - {kernel})
            names |= set() if is_last else defined.types | other.types
        prefix = self._prefix(index)
        return {name: f"{prefix}_{name}" for name in sorted(names)} | (
            {kernel: prefix} if kernel in names else {}
        )

    def _in_other_branches(self, variant: Variant) -> Declarations:
        """What it defines under an `#if` that another compiler, or other flags, would take."""
        code = without_comments(text_of(line for line in variant.lines if not line.keyword))
        found = declarations(code)
        tests = " ".join(line.operand for line in variant.lines if line.keyword in CONDITIONS)
        known = _words(variant.code) | _words(tests) | self._system_words
        known.update(*(other.knobs for other in self._variants))
        return Declarations(found.objects - known, found.types - known)

    def _in_namespace(self, index: int, code: str, names: dict[str, str]) -> str:
        """Put a variant in a namespace. Names that this replaces are removed from `names`."""
        variant, pointer = self._variants[index], self.function_of(index)
        code += f"\nstatic auto const {pointer} = &{variant.source.function};\n"
        for name in [name for name in names if re.search(rf"\bstd::{name}\b", code)]:
            code = re.sub(rf'(?<!std::)(?<!")\b{name}\b', names.pop(name), code)
        if index == len(self._variants) - 1:
            return code
        namespace = f"{self._prefix(index)}_scope"
        defined = variant.defined
        own = defined.objects | defined.types | defined.namespaces
        code = re.sub(
            r"(?<![\w>)\]:])::(\w+)",
            lambda match: f"::{namespace}{match[0]}" if match[1] in own else match[0],
            code,
        )
        usings = "".join(f"using ::{name};\n" for name in self._overloaded if name not in names)
        return f"namespace {namespace} {{\n{usings}{code}}}\nusing {namespace}::{pointer};\n"

    def _system_overloads(self) -> list[str]:
        """The system's functions that the source overloads, and that a namespace would hide."""
        functions = (item for variant in self._variants for item in variant.defined.functions)
        names = sorted({item.name for item in functions if not item.scopes} & self._system_words)
        if not names:
            return []
        probes = "".join(f"namespace aiotune_probe {{ using ::{name}; }}\n" for name in names)
        text = f'{self.opening()}#line 1 "probe"\n{probes}'
        errors = self._compiler.errors(text, syntax_only=True)
        failed = {*map(int, re.findall(r"^probe:(\d+):\d+: error", errors, re.MULTILINE))}
        return [name for line, name in enumerate(names, 1) if line not in failed]

    def _knobs_for_headers(self) -> Iterable[str]:
        """A knob that only a system header reads is set once, since the header is read once."""
        variants = self._variants
        words = {"NDEBUG"}
        for source in {id(variant.source): variant.source for variant in variants}.values():
            words.update(
                WORD.findall(" ".join([source.function, source.text, *source.headers.values()]))
            )
        if not (unused := {name for variant in variants for name in variant.knobs} - words):
            return
        files = [path for path in map(Path, self._header_files) if path.is_file()]
        tests = (_CONDITION.findall(path.read_text(errors="replace")) for path in files)
        code = "\n".join(without_comments(line) for lines in tests for line in lines)
        for name in sorted(unused.intersection(WORD.findall(code))):
            if len(values := {variant.knobs.get(name) for variant in variants}) > 1:
                raise InputError(
                    f"the knob {name} is read by a system header, which one file includes only "
                    "once, but the variants differ in it. Give it one value, or take one variant."
                )
            yield f"#define {name} {values.pop()}"


def _words(code: str) -> set[str]:
    return {*WORD.findall(_STRING.sub("", _DIRECTIVE.sub("", code)))}


def _own_macros(variant: Variant) -> list[str]:
    return [line.name for line in variant.lines if line.keyword in ("define", "undef")]
