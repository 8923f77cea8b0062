"""The task `CKernel`, which builds and times a C or C++ function."""

import dataclasses
import functools
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack

from aiotune.core.errors import InputError
from aiotune.core.kernel_source import IMPLEMENTATION, own_knobs
from aiotune.space.knobs import Knob
from aiotune.tasks.c import serial_openmp, toolchain
from aiotune.tasks.c.builder import CBuilder, c_header, compiler_folder
from aiotune.tasks.c.source import CSource, heavy_prelude, read_words, require_macros
from aiotune.tasks.checked_task import CheckedTask, MakeHarness, Reference
from aiotune.tasks.dispatched_call import DispatchedCall, Dispatcher, is_dispatched
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.rival_builder import RivalBuilder
from aiotune.tasks.rivals import ForEach, Rivals, RivalSpace, joint_fingerprint, kernel_keywords
from aiotune.tasks.task import Args, KernelOptions, Plan

_FUNCTION = re.compile(r"[^\W\d][\w:]*(<[\w:<>,*\s]*>)?")


class _Sources(NamedTuple):
    builder: CBuilder | RivalBuilder
    fingerprint: dict[str, str]
    notes: tuple[str, ...]
    unnamed: set[str]
    """The knobs that the user's code does not name."""


class CKernel(CheckedTask):
    """Builds `source` once per config, with the knobs as `-D` macros, and times `function`.

    Arrays arrive as pointers to aligned row-major copies, and numbers as whatever type the
    function declares. Without `flags`, it is built with -O3, for this CPU, and with OpenMP if it
    uses that. `source` may be a dict of rival implementations, which adds the knob
    `implementation`. `function`, `flags`, `compiler` and `language` may then be dicts too.
    """

    _source: CSource
    _function: str
    _flags: list[str] | None
    _compiler: list[str] | None
    _language: str | None

    def __init__(
        self,
        source: ForEach[str | os.PathLike[str]],
        function: ForEach[str],
        space: RivalSpace = None,
        *,
        args: Args = (),
        reference: Reference | None = None,
        flags: ForEach[str | Sequence[str | os.PathLike[str]] | None] = None,
        compiler: ForEach[str | os.PathLike[str] | Sequence[str] | None] = None,
        language: ForEach[Literal["c", "c++"] | None] = None,
        **options: Unpack[KernelOptions],
    ) -> None:
        keywords = {"flags": flags, "compiler": compiler, "language": language}
        given = kernel_keywords(source, function, space, keywords, options)
        for own in given.values():
            if not isinstance(name := own["function"], str) or not _FUNCTION.fullmatch(name):
                raise InputError(f"function must be the name of a C or C++ function, not {name!r}.")
        first = next(iter(given.values()))["function"]
        label = options.get("name") or first
        attributes = {name: _attributes(label, **own) for name, own in given.items()}

        def reads(name: str, knobs: Mapping[str, Knob]) -> set[str]:
            own = attributes[name]
            return {*own["_source"].knobs_named(knobs, [own["_function"], *(own["_flags"] or ())])}

        rivals = None if None in given else Rivals(label, given, space, reads, options)
        super().__init__(rivals or space, first, args, reference, **options)
        require_macros(self.space, self.name)
        if not callable(args):
            from aiotune.tasks.c.arguments import arg_types_of

            arg_types_of(args)  # It refuses what C cannot take.
        self._set_implementations(attributes)

    def tuned(
        self, config: Mapping[str, Any] | Dispatcher, *, align: int = 64, any_shape: bool = False
    ) -> Callable[..., Any]:
        """Build `config` and load it into this process. It blocks while the compiler runs.

        The callable takes all the arguments, or only those that are not `out`. It returns the
        outputs. Shapes and integers must be as they were in tuning, unless `any_shape`; types must
        always be. An array that is not contiguous, or not aligned to `align` bytes, is copied.

        Given a `Dispatch`, each call gets the variant for its workload, which may be an untuned
        one. Its shapes and integers must be those that `args` gives for that workload.
        """
        from aiotune.tasks.c.tuned_kernel import TunedKernel

        builder, fingerprint = self._build_parts()
        build_key, keeps_state = digest(fingerprint), getattr(config, "keeps_state", False)

        def load(task: CKernel, given: Any) -> TunedKernel:
            valid, which = task._require_valid(given), task.workload if task is not self else None
            # Such a kernel was checked with a library for each workload, and is served so too.
            build = self.name, builder, build_key + task.key if keeps_state else build_key
            return TunedKernel(*build, valid, task._bound_args, align, any_shape, which)

        if is_dispatched(self, config):
            return DispatchedCall(self, config, load)
        return load(self, config)

    def header(self, config: Mapping[str, Any]) -> str:
        """`config` as a C header, with the macros that it was built with.

        It blocks while the compiler finds whether system headers must come before the macros.
        """
        config = self._require_valid(config)
        try:
            builder = self._implementation_of(config)._own_builder()[0]
            with tempfile.TemporaryDirectory(prefix="aiotune-") as folder:
                knobs = own_knobs(config) if self._rivals else config
                clash = builder.clash_that_breaks(knobs, folder)
        except (InputError, OSError, ValueError):  # The macros need no compiler and no source.
            return c_header(self.name, config)
        return c_header(self.name, config, clash, cplusplus=builder.cplusplus)

    def files(self) -> list[Path]:
        def find() -> list[Path]:
            own = (path for task in self._implementations().values() for path in task._find_files())
            return [*dict.fromkeys([*own, *CheckedTask.files(self)])]

        return self._once("files", find)

    def _find_files(self) -> list[Path]:
        cplusplus = self._is_cplusplus(self._source.read())
        try:
            compiler = toolchain.find(self._compiler, cplusplus=cplusplus)
            flags = compiler.default_flags(openmp=False) if self._flags is None else self._flags
        except InputError:  # Only a cluster's workers need one.
            compiler, flags = None, self._flags or []
        return self._source.files(self.space, flags, compiler=compiler, cplusplus=cplusplus)

    def _make_plan(self) -> Plan:
        builder, built_from, notes, unnamed = self._sources
        build_key = self._once("build key", lambda: digest((builder, built_from)))
        return self._plan_with_builder(
            self._fingerprint(built_from),
            self._make_harness(),
            builder,
            build_key,
            shell_build=True,
            baseline=self._baseline,
            notes=notes,
            by_binary=self._checks_binaries_alike,
            unread_knobs=frozenset(unnamed),
        )

    def _harness_maker(self, *, for_case: bool = False) -> MakeHarness:
        from aiotune.tasks.c.harness import CHarness

        return functools.partial(CHarness, compiler_folder=compiler_folder(self._sources.builder))

    def _build_parts(self) -> tuple[CBuilder | RivalBuilder, dict[str, str]]:
        return self._sources[:2]

    @property
    def _sources(self) -> _Sources:
        return self._once("sources", self._read_sources)

    def _read_sources(self) -> _Sources:
        tasks = self._implementations()
        parts = {name: task._own_builder() for name, task in tasks.items()}
        unnamed = {*self.space.knobs} - {IMPLEMENTATION}
        for name, (builder, _, _) in parts.items():
            words = [builder.function, *builder.flags]
            unnamed -= tasks[name]._source.knobs_named(tasks[name].space.knobs, words)
            if _may_be_a_wrapper(builder.compiler):  # It may act on a macro that no source reads.
                unnamed.clear()
        builders = {
            name: dataclasses.replace(
                builder, subfolder=f"source-{at}" if name else "", unnamed=sorted(unnamed)
            )
            for at, (name, (builder, _, _)) in enumerate(parts.items())
        }
        if self._rivals is None:
            return _Sources(builders[None], *parts[None][1:], unnamed)
        fingerprint = joint_fingerprint({name: part[1] for name, part in parts.items()})
        notes = (f"in {name}, {note}" for name, part in parts.items() for note in part[2])
        return _Sources(RivalBuilder(builders), fingerprint, tuple(notes), unnamed)

    def _is_cplusplus(self, text: bytes) -> bool:
        if self._language is not None:
            return self._language == "c++"
        by_compiler = any("++" in os.path.basename(word) for word in self._compiler or ())
        by_flag = any(re.match(r"-std=\w+\+\+", flag) for flag in self._flags or ())
        return by_compiler or by_flag or self._source.is_cplusplus(text)

    def _own_builder(self) -> tuple[CBuilder, dict[str, str], tuple[str, ...]]:
        """Return the builder, the digests of what it builds from, and notes for the user."""
        text = self._source.read()
        cplusplus = self._is_cplusplus(text)
        compiler = toolchain.find(self._compiler, cplusplus=cplusplus)
        flags = compiler.default_flags(openmp=False) if self._flags is None else self._flags
        found = self._source.dependencies(
            text, self.space, flags, compiler=compiler, cplusplus=cplusplus
        )
        included = [*found.values()]
        openmp = any(map(toolchain.USES_OPENMP.search, [text, *included]))
        flags = compiler.default_flags(openmp=openmp) if self._flags is None else self._flags
        notes: tuple[str, ...] = ()
        if openmp and not any("openmp" in flag for flag in flags):
            why = "this compiler lacks it" if self._flags is None else "flags= has no -fopenmp"
            notes = (f"the source uses OpenMP, but {why}, so it runs on one thread.",)
        # Only GCC notices a macro that makes a precompiled header wrong.
        prelude = heavy_prelude(text) if compiler.is_gcc else b""
        path = self._source.path
        # These flags hold a path of this installation, so the fingerprint leaves them out.
        full = [*flags, *serial_openmp.header_flags(flags)] if openmp else flags
        builder = CBuilder(
            compiler.command, full, self._function, text, path, cplusplus, compiler.is_gcc, prelude
        )
        fingerprint = {
            "source": digest((text, included, self._function, cplusplus)),
            "flags": digest(flags),
            "toolchain": digest(compiler.identity),
        }
        return builder, fingerprint, notes


def _attributes(
    task: str, source: Any, function: str, flags: Any, compiler: Any, language: Any
) -> dict[str, Any]:
    if language not in (None, "c", "c++"):
        raise InputError(f"{task}: language is 'c' or 'c++', not {language!r}.")
    return {
        "_source": CSource(source),
        "_function": function,
        "_flags": None if flags is None else read_words(flags, f"{task}: flags"),
        "_compiler": None if compiler is None else read_words(compiler, f"{task}: compiler"),
        "_language": language,
    }


def _may_be_a_wrapper(command: Sequence[str]) -> bool:
    try:
        with open(command[0], "rb") as file:
            return (
                len(command) > 1 or file.read(2) == b"#!" or command[0].endswith((".bat", ".cmd"))
            )
    except OSError:
        return True


def source_suffix(task: CKernel) -> str:
    """The suffix by which a compiler knows the language of the task's dispatcher."""
    try:
        return ".cpp" if task._is_cplusplus(task._source.read()) else ".c"
    except InputError:  # The source has gone since it was tuned.
        return ".c"
