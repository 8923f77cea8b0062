"""From a layer and a config to an object file, built once."""

import functools
import hashlib
import inspect
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotune.core import machine
from aiotune.core.jsonvalue import Config, canonical
from aiotune.models.backend import llvm, object_cache
from aiotune.models.backend.host_support import triple_of
from aiotune.models.backend.tvm_import import tvm
from aiotune.models.backend.user_template import template_ir
from aiotune.models.kernels.layer_algorithms import BUILT_IN, LayerAlgorithms
from aiotune.models.kernels.user_template import UserAlgorithm


@dataclass(frozen=True)
class KernelObject:
    symbol: str  # The one function that it exports. Equal code for one target has equal symbols.
    path: Path  # In the cache, so it is not to be changed or moved.


def build_object(algorithms: LayerAlgorithms, config: Config, spec: dict[str, Any]) -> KernelObject:
    return object_from_ir(_kernel_ir(algorithms, config, spec), spec)


def build_objects(
    jobs: Iterable[tuple[LayerAlgorithms, Config]], spec: dict[str, Any]
) -> list[KernelObject]:
    """An object for each job, in order. LLVM runs without the GIL, so threads use every core."""
    pool = ThreadPoolExecutor(machine.usable_cores())
    started: dict[str, Future[KernelObject]] = {}
    futures: list[Future[KernelObject] | KernelObject] = []
    try:
        for algorithms, config in jobs:
            if remembered := _recall(algorithms, config, spec):
                futures.append(remembered)
                continue
            ir = _kernel_ir(algorithms, config, spec)
            if ir not in started:
                started[ir] = pool.submit(object_from_ir, ir, spec)
            futures.append(started[ir])
        return [item.result() if isinstance(item, Future) else item for item in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def remember(
    algorithms: LayerAlgorithms, config: Config, spec: dict[str, Any], kernel: KernelObject
) -> None:
    """Let `build_objects` find a tuned kernel without first writing its IR, which is slow."""
    if key := _recipe_key(algorithms, config, spec):
        object_cache.store(key, f"{kernel.symbol}\n".encode())


def object_from_ir(ir: str, spec: dict[str, Any]) -> KernelObject:
    target = {key: value for key, value in spec.items() if key != "num-cores"}
    recipe = canonical([_compiler_version(), triple_of(spec), target, ir])
    symbol = f"kernel_{hashlib.sha256(recipe.encode()).hexdigest()[:32]}"
    path = object_cache.find(symbol)
    return KernelObject(
        symbol, path or object_cache.store(symbol, llvm.compile_ir(ir, symbol, spec))
    )


def _recall(
    algorithms: LayerAlgorithms, config: Config, spec: dict[str, Any]
) -> KernelObject | None:
    if (key := _recipe_key(algorithms, config, spec)) and (entry := object_cache.find(key)):
        symbol = entry.read_bytes().partition(b"\n")[0].decode()
        if path := object_cache.find(symbol):
            return KernelObject(symbol, path)
    return None


def _recipe_key(algorithms: LayerAlgorithms, config: Config, spec: dict[str, Any]) -> str | None:
    """A hash of all that a built-in kernel is made from. A user's template has none."""
    if config["algorithm"] not in BUILT_IN:
        return None
    layer, cpu = algorithms.layer.to_json(), repr(algorithms.cpu)
    recipe = canonical([_generator_version(), triple_of(spec), spec, layer, cpu, config])
    return f"recipe_{hashlib.sha256(recipe.encode()).hexdigest()[:32]}"


@functools.cache
def _generator_version() -> str:
    digest, package = hashlib.sha256(_compiler_version().encode()), Path(__file__).parent.parent
    for folder in ("backend", "graph", "kernels"):
        for file in sorted((package / folder).glob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _kernel_ir(algorithms: LayerAlgorithms, config: Config, spec: dict[str, Any]) -> str:
    algorithm = algorithms.algorithms[config["algorithm"]]
    if isinstance(algorithm, UserAlgorithm):
        return template_ir(algorithm, config, spec)
    return algorithms.llvm_ir(config)


@functools.cache
def _compiler_version() -> str:
    """All that turns IR into an object: TVM's LLVM, and the way that it is called."""
    return f"{tvm.__version__} {hashlib.sha256(inspect.getsource(llvm).encode()).hexdigest()}"
