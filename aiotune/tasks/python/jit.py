"""The JIT compilers that a `Function` may use, and how to stop each between compiling and running.

Triton and `torch.compile` keep what they compile in disk caches of their own, which all workers
share. Numba is given one by `numba_cache`. None is imported unless the function uses it.
"""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aiotune.tasks.dependencies.reach import Reach

NUMBA, TRITON, INDUCTOR = "numba", "triton", "inductor"

Interceptor = Callable[[object, Callable[[], object], Callable[[], Any]], Any]
"""An interceptor makes a call, given a kernel and the functions that compile and launch it."""

_TORCH_COMPILER = ("torch._dynamo.eval_frame", "torch._inductor")
_MAX_RECOMPILES = 100_000


def jits_of(reach: "Reach") -> list[str]:
    """The JITs that some code refers to, or imports."""
    homes, tops = _homes(reach), packages_of(reach)
    is_interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")
    calls_compile = "torch" in tops and "compile" in reach.dependencies.names
    found = {
        NUMBA: "numba" in tops,
        TRITON: "triton" in tops and not is_interpreted,
        INDUCTOR: calls_compile or any(home.startswith(_TORCH_COMPILER) for home in homes),
    }
    return [name for name, is_used in found.items() if is_used]


def packages_of(reach: "Reach") -> set[str]:
    """The top-level packages that some code refers to, or imports."""
    return {home.partition(".")[0] for home in _homes(reach)}


def _homes(reach: "Reach") -> set[str]:
    found = reach.dependencies
    return {*found.versions, *found.module_files(), *map(_home, reach.values)}


def _home(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):
        if value is getattr(sys.modules.get("torch"), "compile", None):
            return _TORCH_COMPILER[0]
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type) else type(value)).__module__)


def prepare(jits: Collection[str]) -> None:
    """Make a config compile alike in every worker, whatever that has compiled before."""
    if NUMBA in jits:
        from aiotune.tasks.python import numba_cache

        numba_cache.install()
    if INDUCTOR in jits:
        config: Any = importlib.import_module("torch._dynamo.config")
        # Otherwise the second config makes a knob symbolic, and the ninth is not compiled at all.
        config.automatic_dynamic_shapes = False
        config.cache_size_limit = config.accumulated_cache_size_limit = _MAX_RECOMPILES


def provide_triton_allocator() -> None:
    """A kernel that makes tensor descriptors needs one, and the host's does not reach a worker."""
    allocation = sys.modules.get("triton.runtime._allocation")
    current = getattr(getattr(allocation, "_allocator", None), "get", lambda: None)()
    if type(current).__name__ == "NullAllocator":
        sys.modules["triton"].set_allocator(_allocate_on_gpu)


def _allocate_on_gpu(size: int, alignment: int, stream: int | None) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(size, dtype=torch.int8, device="cuda")  # It is aligned to 512 bytes.


def with_artifact(candidate: Callable[[int], Any], artifact: str) -> Callable[[int], Any]:
    """The candidate, made to load what its build compiled. An artifact names Numba's folder."""
    if not (name := Path(artifact).read_text("utf-8")):
        return candidate
    from aiotune.tasks.python.numba_cache import FolderCache

    folder = Path(name)

    def call(calls: int) -> Any:
        FolderCache.folder = folder
        try:
            return candidate(calls)
        finally:
            FolderCache.folder = None

    return call


@contextlib.contextmanager
def intercepted(jits: Collection[str], intercept: Interceptor, folder: Path) -> Iterator[None]:
    """Meanwhile, every call of a compiled kernel goes through `intercept`."""
    with contextlib.ExitStack() as stack:
        if NUMBA in jits:
            from aiotune.tasks.python import numba_cache

            stack.enter_context(numba_cache.intercepted(intercept, folder))
        if TRITON in jits:
            stack.enter_context(_triton_intercepted(intercept))
        if INDUCTOR in jits:
            stack.enter_context(_inductor_intercepted(intercept))
        yield


def _triton_intercepted(intercept: Interceptor) -> contextlib.AbstractContextManager[None]:
    kind = importlib.import_module("triton.runtime.jit").JITFunction
    launch = kind.run

    def run(kernel: Any, /, *args: Any, warmup: bool, **keywords: Any) -> Any:
        call = functools.partial(launch, kernel, *args, **keywords)
        return intercept(kernel, lambda: call(warmup=True), lambda: call(warmup=warmup))

    return patched(kind, "run", run)


def _inductor_intercepted(intercept: Interceptor) -> contextlib.AbstractContextManager[None]:
    try:
        kind = importlib.import_module("torch._inductor.output_code").CompiledFxGraph
    except ImportError:  # Before PyTorch 2.6.
        kind = importlib.import_module("torch._inductor.codecache").CompiledFxGraph
    launch = kind.__call__

    def call(graph: Any, inputs: Any) -> Any:
        return intercept(graph, lambda: None, lambda: launch(graph, inputs))

    return patched(kind, "__call__", call)


@contextlib.contextmanager
def patched(kind: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a class or a module for the length of a block."""
    own = {name: vars(kind)[name]} if name in vars(kind) else {}
    setattr(kind, name, value)
    try:
        yield
    finally:
        if own:
            setattr(kind, name, own[name])
        else:
            delattr(kind, name)
