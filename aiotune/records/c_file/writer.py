"""Puts a dispatcher's C file together, and checks that it compiles."""

import dataclasses
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config, show
from aiotune.core.kernel_source import IMPLEMENTATION, KernelSource
from aiotune.core.textfile import read_text
from aiotune.records.c_file import kept_sources
from aiotune.records.c_file.compiler import Compiler
from aiotune.records.c_file.entry_parameters import entry_parameters
from aiotune.records.c_file.rule_code import RuleWriter
from aiotune.records.c_file.signature import Signature
from aiotune.records.c_file.source_lines import without_comments
from aiotune.records.c_file.variants import Variant, VariantWriter, read_variant
from aiotune.records.dispatch_rule import Rule, flatten
from aiotune.records.record import TaskKey

SUFFIXES = (".c", ".cpp", ".cc", ".cxx")

_MAX_DIAGNOSTICS = 2000  # Characters.
_WRITTEN_BY_US = "as tuned by aiotune"  # A header of knobs says so too.
_logger = logging.getLogger("aiotune")
_UNLIKE_TYPES = "aiotune_types_differ"
_CPLUSPLUS_CHECK = """
#include <type_traits>
template <int...> struct aiotune_kinds {{}};
template <class T> struct aiotune_kind {{
    enum {{ value = 2 * sizeof(T) + std::is_floating_point<T>::value }};
}};
template <> struct aiotune_kind<void> {{ enum {{ value = 0 }}; }};
template <class R, class... A>
aiotune_kinds<aiotune_kind<R>::value, aiotune_kind<A>::value...> aiotune_kinds_of(R (*)(A...));
{assertions}
"""
_DISPATCHER = """\
/* A program may define this as a statement of its own, such as a `return`. */
#ifndef AIOTUNE_NO_VARIANT
#include <stdio.h>
#define AIOTUNE_NO_VARIANT \\
    fputs("{name}: no tuned variant is valid for these arguments.\\n", stderr)
#endif

{opening}{linkage}{signature};

{linkage}{signature} {{
    typedef {own} aiotune_kernel;
    /* Being volatile keeps the variants from being inlined, as they were not when timed. */
    static aiotune_kernel const volatile aiotune_kernels[] = {{
{kernels}    }};
    const int aiotune_variant = {name}_variant({entries});
    if (aiotune_variant < 0) {{
        AIOTUNE_NO_VARIANT;
        __builtin_abort();
    }}
    {result}aiotune_kernels[aiotune_variant]({arguments});
}}
{closing}"""


def find_source(
    tasks: Sequence[TaskKey], records: Path | None, known: KernelSource | None
) -> KernelSource:
    """The source that a dispatcher's workloads were tuned with."""
    if not tasks:
        raise InputError("a JSON file holds no source. Load the records folder instead.")
    if len({*map(kept_sources.build_of, tasks)}) > 1:
        raise InputError(
            "its workloads were tuned with different sources or flags. Tune them all with one, "
            "in a new records folder if this one has workloads that are no longer wanted."
        )
    if known is None and records is not None:
        known = kept_sources.load_source(records if records.is_dir() else records.parent, tasks[0])
    if known is None:
        raise InputError(
            "its source is not known. A run keeps that of a CKernel with workloads, in the "
            "records' folder `sources`. For any other task, write a .json file."
        )
    return known


def write(rule: Rule, tasks: Sequence[TaskKey], source: KernelSource, target: Path) -> str:
    """The file's text. It blocks while the compiler runs."""
    sources = source, *source.rivals.values()
    if any(os.path.realpath(target) in (own.path, *own.headers) for own in sources):
        raise InputError(f"{target} is its own source. Give the file another name.")
    refuse_to_replace_code(target)
    if edited := source.edited_files():
        _logger.warning(
            "%s has changed since it was tuned, and %s gets the code as it was then. To ship the "
            "change, tune again.",
            *(edited[0], target.name),
        )
    source = _built_for(source, rule.configs)
    compiler = Compiler(source)
    variants = [read_variant(source, config, compiler) for config in rule.configs]
    signature = _named(variants[-1], source.function)
    copies = VariantWriter(source, variants, compiler, signature.name)
    workloads = [key.workload for key in tasks]
    entries = entry_parameters(rule, workloads, source, signature)
    flat = [*map(flatten, workloads)]
    floats = {entry: any(isinstance(each[entry], float) for each in flat) for entry in entries}
    chooser = RuleWriter(rule, floats, workloads[0]).write(f"{signature.name}_variant")
    if source.cplusplus and signature.has_c_linkage:
        chooser = f'extern "C" {{\n{chooser}}}\n'
    fixed = {entry: value for entry, value in flat[0].items() if entry not in entries}
    parts = [_comment(*_heading(signature, tasks, source, entries, fixed, target.name))]
    parts.append(copies.opening())
    for index, config in enumerate(rule.configs):
        parts.append(_comment(f"Variant {index}: {show(config)}") + copies.write(index))
    functions = [*map(copies.function_of, range(len(variants)))]
    parts.append(_comment("The choice among the variants.") + chooser)
    parts.append(_dispatcher(signature, functions, [*entries.values()], source.cplusplus))
    text = "\n".join(parts)
    errors = compiler.errors(text + _type_checks(variants, copies, source.cplusplus))
    if _UNLIKE_TYPES in errors:
        raise _unlike_signatures()
    if errors:
        reason = shorten(errors.strip(), _MAX_DIAGNOSTICS)
        raise InputError(f"its variants do not compile as one file:\n{reason}")
    return text


def refuse_to_replace_code(target: Path) -> None:
    """A file of macros alone may be a stand-in for tuned ones, but other code is the user's own."""
    if not target.is_file() or _WRITTEN_BY_US in (text := read_text(target)):
        return
    lines = without_comments(text).splitlines()
    if any(";" in line for line in lines if not line.lstrip().startswith("#")):
        raise InputError(
            f"{target} holds code that aiotune did not write. Give another name, or remove it."
        )


def _built_for(source: KernelSource, configs: Sequence[Config]) -> KernelSource:
    """`source` with the compiler and the flags of the implementations that the configs choose."""
    if not source.rivals:
        return source
    names = dict.fromkeys(str(config.get(IMPLEMENTATION)) for config in configs)
    if missing := names.keys() - source.rivals.keys():
        raise InputError(f"the source of its implementation {min(missing)} is not known.")
    # A source that does not use OpenMP is the same with its flags.
    ways = {
        name: (
            own.cplusplus,
            own.compiler,
            own.settings,
            [f for f in own.flags if "openmp" not in f],
        )
        for name, own in source.rivals.items()
        if name in names
    }
    if len({*map(repr, ways.values())}) > 1:
        raise InputError(
            f"its implementations {' and '.join(ways)} differ in language, compiler or flags, "
            "so one file cannot hold them. Give them the same, or write a .json file."
        )
    widest = max((source.rivals[name] for name in names), key=lambda own: len(own.flags))
    return dataclasses.replace(
        widest, function=source.function, arguments=source.arguments, rivals=source.rivals
    )


def _named(variant: Variant, function: str) -> Signature:
    """A variant's signature under the task's own name, whichever implementation it has."""
    signature = variant.signature
    if variant.source.function == function:
        return signature
    *scopes, name = function.partition("<")[0].split("::")
    text = re.sub(rf"\b{signature.name}\b(?=\s*\()", name, signature.text, count=1)
    return dataclasses.replace(
        signature, name=name, namespaces=tuple(filter(None, scopes)), text=text
    )


def _heading(
    signature: Signature,
    tasks: Sequence[TaskKey],
    source: KernelSource,
    entries: dict[str, str],
    fixed: dict[str, object],
    file_name: str,
) -> Iterator[str]:
    flags = source.flags
    for_linker = [flag for flag in flags if re.match(r"-[lL]|-Wl,|[^-].*\.(a|o|so|dylib)$", flag)]
    command = [source.compiler, *(flag for flag in flags if flag not in for_linker)]
    if source.cplusplus == file_name.endswith(".c"):
        command += ["-x", "c++" if source.cplusplus else "c"]
    command += ["-c", file_name]
    libraries = [*for_linker, *(flag for flag in flags if "openmp" in flag), "-lm"]
    name, device = signature.name, tasks[0].device
    yield f"{name}, {_WRITTEN_BY_US} for {len(tasks):,} workloads on {device}."
    yield ""
    yield f"Build it in place of its source:  {machine.shell_line(command)}"
    yield f"Link with:  {machine.shell_line(libraries)}"
    yield ""
    yield f"    {signature.text};"
    yield ""
    yield "That calls the variant that suits its arguments, and aborts if none is valid for them."
    yield f"{name}_variant({', '.join(entries.values())}) gives the variant's number, or -1."
    if fixed:
        yield f"Every workload had {show(fixed)}, which is taken to hold."
    yield "Each variant has its own copy of the source's other functions and variables, so"
    yield "whatever else your program calls must be in a file of its own."


def _comment(*lines: str) -> str:
    """No text can end the comment, start another, or join lines by a backslash or a trigraph."""
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in lines)
    safe = [re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line) for line in printable]
    if len(safe) == 1:
        return f"/* {safe[0]} */\n"
    return "/*" + "\n *".join(f" {line}".rstrip() for line in safe) + "\n */\n"


def _dispatcher(
    signature: Signature, functions: list[str], entries: list[str], cplusplus: bool
) -> str:
    return _DISPATCHER.format(
        name=signature.name,
        signature=signature.text,
        opening="".join(f"namespace {name} {{\n" for name in signature.namespaces),
        closing="}\n" * len(signature.namespaces),
        linkage='extern "C" ' if cplusplus and signature.has_c_linkage else "",
        own=f"__typeof__(+{functions[-1]})" if cplusplus else f"__typeof__(&{functions[-1]})",
        kernels="".join(f"        (aiotune_kernel)(void (*)(void)){name},\n" for name in functions),
        entries=", ".join(entries),
        result="" if signature.result_type == "void" else "return ",
        arguments=", ".join(parameter.name for parameter in signature.parameters),
    )


def _type_checks(variants: Sequence[Variant], copies: VariantWriter, cplusplus: bool) -> str:
    """Assertions that every variant can be called through the last one's type."""
    last = len(variants) - 1
    if cplusplus:
        kinds = [f"decltype(aiotune_kinds_of({copies.function_of(at)}))" for at in range(last + 1)]
        same = (f"std::is_same<{kind}, {kinds[-1]}>::value" for kind in kinds)
        lines = (f'static_assert({test}, "{_UNLIKE_TYPES}");\n' for test in same)
        return _CPLUSPLUS_CHECK.format(assertions="".join(lines))
    types = [
        [variant.signature.result_type, *(item.value_type for item in variant.signature.parameters)]
        for variant in variants
    ]
    if len({*map(len, types)}) > 1:
        raise _unlike_signatures()
    checks = []
    for index, own in enumerate(types[:last]):
        for ours, theirs in zip(own, types[last], strict=True):
            pair = copies.type_in(index, ours or "void *"), theirs or "void *"
            if pair[0] != pair[1]:
                sizes = " == ".join(f"sizeof({name})" for name in pair)
                classes = " == ".join(f"__builtin_classify_type(*({name} *)0)" for name in pair)
                test = "0" if "void" in pair else f"{sizes} && {classes}"
                checks.append(f'_Static_assert({test}, "{_UNLIKE_TYPES}");\n')
    return "".join(checks)


def _unlike_signatures() -> InputError:
    return InputError(
        "a knob changes the type of a parameter or of the result, so the variants have no one "
        "signature. Give the function fixed types, and convert them inside it."
    )
