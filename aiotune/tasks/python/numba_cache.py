"""Hands Numba's machine code from a build worker to the run workers, through a folder.

`cache=True` would not do. It needs a source file, ignores the globals that a kernel has frozen,
and gives two kernels one file if they are saved at the same moment.
"""

import contextlib
import functools
import itertools
import pickle
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numba.core import bytecode, compiler, serialize, sigutils, utils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import OmittedArg
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import fold_arguments

from aiotune.core.atomic import atomic_write
from aiotune.tasks.dependencies.value_walk import ValueWalk
from aiotune.tasks.python.jit import Interceptor, patched


class FolderCache:
    """Stands in front of the cache of one dispatcher, with the interface of Numba's caches."""

    folder: Path | None = None
    """The folder of the config which this worker is building or running."""
    is_building = False

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher, self._own = dispatcher, dispatcher._cache
        self._names: dict[Any, str] = {}
        self._pickled: dict[Any, bytes] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def load_overload(self, signature: Any, context: Any) -> Any:
        if self.folder is not None:
            dispatcher, (types, result) = self._dispatcher, sigutils.normalize_signature(signature)
            # The name is made now, as this is when Numba reads the kernel's globals.
            parts = dispatcher, repr(dispatcher.locals), repr(types), repr(result)
            name = self._names[types] = ValueWalk().add(parts).hexdigest()
            self._pickled.pop(types, None)
            with contextlib.suppress(OSError, ImportError):  # Then it is compiled here.
                pickled = (self.folder / name).read_bytes()
                context.refresh()
                compiled = compiler.CompileResult._rebuild(context, *pickle.loads(pickled))
                self._pickled[types] = pickled
                return compiled
        return None if self.is_building else self._own.load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self.is_building:
            self._own.save_overload(signature, compiled)

    def share(self, types: Any, compiled: Any) -> None:
        """Write an overload to the folder, unless it holds addresses that are this process's."""
        is_local = compiled.objectmode or compiled.lifted or compiled.library.has_dynamic_globals
        if is_local or self.folder is None or types not in self._names:
            return
        if not (path := self.folder / self._names[types]).exists():
            if types not in self._pickled:
                self._pickled[types] = serialize.dumps(compiled._reduce())
            with atomic_write(path) as temporary:
                temporary.write_bytes(self._pickled[types])


@functools.cache
def install() -> None:
    """Give each dispatcher a `FolderCache` when it first compiles."""
    compile_ = CPUDispatcher.compile

    def compile_with_cache(dispatcher: Any, signature: Any) -> Any:
        if not isinstance(dispatcher._cache, FolderCache):
            dispatcher._cache = FolderCache(dispatcher)
        return compile_(dispatcher, signature)

    CPUDispatcher.compile = compile_with_cache
    # Numba gives this module to a kernel whose own cannot be imported, and imports it to load one.
    sys.modules.setdefault(utils._dynamic_modname, utils._dynamic_module)
    # Symbols are told apart by this counter, and a run worker loads those of many processes.
    bytecode.FunctionIdentity._unique_ids = itertools.count(secrets.randbits(48))


@contextlib.contextmanager
def intercepted(intercept: Interceptor, folder: Path) -> Iterator[None]:
    """Meanwhile, a kernel that Python calls is compiled into the folder before it is launched."""
    launch = CPUDispatcher.__call__

    def call(dispatcher: Any, /, *args: Any, **keywords: Any) -> Any:
        run = functools.partial(launch, dispatcher, *args, **keywords)
        if global_compiler_lock.is_locked():  # The compiler itself calls some kernels.
            return run()
        return intercept(dispatcher, lambda: _compile(dispatcher, args, keywords), run)

    with (
        patched(CPUDispatcher, "__call__", call),
        patched(FolderCache, "folder", folder),
        patched(FolderCache, "is_building", True),
    ):
        yield


def _compile(dispatcher: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    entry_point = None
    if dispatcher._can_compile:  # If not, it was given its signatures, and has compiled them.
        folded = fold_arguments(
            dispatcher._compiler.pysig,
            args,
            keywords,
            normal_handler=lambda index, parameter, value: value,
            default_handler=lambda index, parameter, value: OmittedArg(value),
            stararg_handler=lambda index, parameter, values: tuple(values),
        )
        entry_point = dispatcher._compile_for_args(*folded)
    if isinstance(dispatcher._cache, FolderCache):
        for types, compiled in dispatcher.overloads.items():
            if entry_point is None or compiled.entry_point is entry_point:
                with contextlib.suppress(Exception):  # The run worker then compiles it itself.
                    dispatcher._cache.share(types, compiled)
