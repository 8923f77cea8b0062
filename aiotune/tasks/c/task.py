"""The task `CKernel`, which builds and times a C or C++ function."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from aiotune.core.errors import InputError
from aiotune.tasks.c import toolchain
from aiotune.tasks.c.builder import CBuilder, c_header
from aiotune.tasks.c.source import CSource, heavy_prelude, read_words, require_macros
from aiotune.tasks.checked_task import CheckedTask
from aiotune.tasks.dispatched_call import DispatchedCall, Dispatcher, is_dispatched
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.task import Args, KernelOptions, Plan, SpaceLike

_FUNCTION = re.compile(r"[^\W\d][\w:]*(<[\w:<>,*\s]*>)?")


class CKernel(CheckedTask):
    """Builds `source` once per config, with the knobs as `-D` macros, and times `function`.

    Arrays arrive as pointers to aligned row-major copies, and numbers as whatever type the
    function declares. Without `flags`, it is built with -O3, for this CPU, and with OpenMP if it
    uses that.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        function: str,
        space: SpaceLike,
        *,
        args: Args = (),
        reference: Callable[..., Any] | None = None,
        flags: str | Sequence[str | os.PathLike[str]] | None = None,
        compiler: str | os.PathLike[str] | Sequence[str] | None = None,
        language: Literal["c", "c++"] | None = None,
        **options: Unpack[KernelOptions],
    ) -> None:
        if not isinstance(function, str) or not _FUNCTION.fullmatch(function):
            raise InputError(f"function must be the name of a C or C++ function, not {function!r}.")
        super().__init__(space, function, args, reference, **options)
        if language not in (None, "c", "c++"):
            raise InputError(f"{self.name}: language is 'c' or 'c++', not {language!r}.")
        require_macros(self.space, self.name)
        if not callable(args):
            from aiotune.tasks.c.arguments import arg_types_of

            arg_types_of(args)  # It refuses what C cannot take.
        self._source = CSource(source)
        self._function = function
        self._flags = None if flags is None else read_words(flags, f"{self.name}: flags")
        self._compiler = (
            None if compiler is None else read_words(compiler, f"{self.name}: compiler")
        )
        self._language = language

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

        builder, fingerprint, _ = self._builder()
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
            builder = self._builder()[0]
            with tempfile.TemporaryDirectory(prefix="aiotune-") as folder:
                clash = builder.clash_that_breaks(config, folder)
        except (InputError, OSError, ValueError):  # The macros need no compiler and no source.
            return c_header(self.name, config)
        return c_header(self.name, config, clash, cplusplus=builder.cplusplus)

    def files(self) -> list[Path]:
        return self._once("files", self._find_files)

    def _find_files(self) -> list[Path]:
        cplusplus = self._is_cplusplus(self._source.read())
        try:
            compiler = toolchain.find(self._compiler, cplusplus=cplusplus)
            flags = compiler.default_flags(openmp=False) if self._flags is None else self._flags
        except InputError:  # Only a cluster's workers need one.
            compiler, flags = None, self._flags or []
        return self._source.files(self.space, flags, compiler=compiler, cplusplus=cplusplus)

    def plan(self) -> Plan:
        from aiotune.tasks.c.harness import CHarness

        builder, built_from, notes = self._once("sources", self._builder)
        build_key = self._once("build key", lambda: digest((builder, built_from)))
        harness = CHarness(self._check_spec(), os.path.dirname(builder.compiler[0]))
        return self._plan_with_builder(
            built_from | self._fingerprint(),
            harness,
            builder,
            build_key,
            shell_build=True,
            baseline=self._baseline,
            notes=notes,
        )

    def _is_cplusplus(self, text: bytes) -> bool:
        if self._language is not None:
            return self._language == "c++"
        by_compiler = any("++" in os.path.basename(word) for word in self._compiler or ())
        by_flag = any(re.match(r"-std=\w+\+\+", flag) for flag in self._flags or ())
        return by_compiler or by_flag or self._source.is_cplusplus(text)

    def _builder(self) -> tuple[CBuilder, dict[str, str], tuple[str, ...]]:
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
        builder = CBuilder(
            compiler.command, flags, self._function, text, path, cplusplus, compiler.is_gcc, prelude
        )
        fingerprint = {
            "source": digest((text, included, self._function, cplusplus)),
            "flags": digest(flags),
            "toolchain": digest(compiler.identity),
        }
        return builder, fingerprint, notes


def source_suffix(task: CKernel) -> str:
    """The suffix by which a compiler knows the language of the task's dispatcher."""
    try:
        return ".cpp" if task._is_cplusplus(task._source.read()) else ".c"
    except InputError:  # The source has gone since it was tuned.
        return ".c"
