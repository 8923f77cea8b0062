"""Copies what a `CKernel` is built from, for the C file of its dispatcher."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aiotune.core.errors import InputError
from aiotune.core.kernel_source import KernelSource, file_digests
from aiotune.core.textfile import source_code
from aiotune.tasks.c import toolchain
from aiotune.tasks.c.flags import expand_response_files, without_outputs
from aiotune.tasks.c.preprocessor import path_variables
from aiotune.tasks.c.task import CKernel
from aiotune.tasks.call_entries import example_arguments

_INSTALLED = ("/usr/include", "/usr/lib", "/usr/local/include", "/opt/homebrew", sys.prefix)
_OPTION = re.compile(r"(-D|-U|-I|-iquote|-include|-imacros)(.*)", re.DOTALL)
_SUFFIXES = {False: (".c",), True: (".c", ".cpp", ".cc", ".cxx", ".c++", ".C")}


def snapshot(members: Sequence[CKernel]) -> KernelSource:
    """The source of tasks that are built alike. It blocks, and calls their `args`."""
    tasks, arguments = members[0]._implementations(), [*_arguments(members)]
    sources = {name: _snapshot(task) for name, task in tasks.items()}
    first = next(iter(sources.values()))
    return dataclasses.replace(first, arguments=arguments, rivals={} if None in tasks else sources)


def _snapshot(task: CKernel) -> KernelSource:
    text = task._source.read()
    cplusplus = task._is_cplusplus(text)
    try:
        compiler = toolchain.find(task._compiler, cplusplus=cplusplus)
    except InputError:  # Only a cluster's workers need one.
        compiler = None
    found = task._source.dependencies(
        text, task.space, task._flags or [], compiler=compiler, cplusplus=cplusplus
    )
    flags = task._flags
    if flags is None:
        openmp = any(map(toolchain.USES_OPENMP.search, [text, *found.values()]))
        usual = ["-O3", "-march=native", *(["-fopenmp"] if openmp else [])]
        flags = compiler.default_flags(openmp=openmp) if compiler else usual
    command = compiler.command if compiler else task._compiler or ["c++" if cplusplus else "cc"]
    first, last, folders, settings, others = [], [], [], [], []
    for option, operand in _options(without_outputs(expand_response_files([*command[1:], *flags]))):
        real = os.path.realpath(operand)
        if option == "-D":
            name, has_value, value = operand.partition("=")
            settings.append(f"#define {name} {value if has_value else 1}")
        elif option == "-U":
            settings.append(f"#undef {operand}")
        elif option in ("-include", "-imacros"):
            first.append(f'#include "{real if os.path.isfile(real) else operand}"\n')
        elif option and not _is_installed(real):
            folders.append(real)
        elif not option and operand.endswith(_SUFFIXES[cplusplus]) and os.path.isfile(real):
            last.append(f'\n#include "{real}"')
        else:
            others.append(option + operand)
    listed = os.pathsep.join(path_variables(os.environ, cplusplus=cplusplus).values())
    paths = map(os.path.realpath, filter(None, listed.split(os.pathsep)))
    source = KernelSource(
        task._function,
        cplusplus,
        "".join([*first, _decoded(text), *last]),
        os.path.realpath(task._source.path or Path("source")),
        {
            str(path): _decoded(source_code(content))
            for path, content in found.items()
            if b"\0" not in source_code(content) and not _is_installed(str(path))
        },
        [*folders, *(path for path in paths if not _is_installed(path))],
        settings,
        os.path.basename(command[0]),
        others,
        [],
    )
    files = [*([source.path] if task._source.path else []), *source.headers]
    return dataclasses.replace(source, digests=file_digests(files))


def _options(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each preprocessor option with its operand. Any other word comes with an empty option."""
    words = iter(flags)
    for word in words:
        match = _OPTION.fullmatch(word)
        yield (match[1], match[2] or next(words, "")) if match else ("", word)


def _is_installed(path: str) -> bool:
    """Whether it is a library's, which whoever builds the dispatcher has too."""
    return any(map(Path(path).is_relative_to, _INSTALLED))


def _decoded(content: bytes) -> str:
    return content.decode(errors="replace").replace("\r\n", "\n")


def _arguments(members: Sequence[CKernel]) -> Iterator[tuple[dict[str, Any], list[Any]]]:
    if len(members) == 1 and callable(members[0]._args):
        return  # A task that is tuned alone makes its arguments in workers only.
    for member, args in example_arguments(members):
        numbers = [arg.item() if isinstance(arg, np.number | np.bool_) else arg for arg in args]
        yield member.workload, [n if isinstance(n, int | float) else None for n in numbers]
