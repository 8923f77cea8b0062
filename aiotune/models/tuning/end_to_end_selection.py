"""Compares the close configs of each layer inside the whole model.

Alone, a layer finds its input in its own core's cache, and pays nothing for what it evicts.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tvm_ffi
from numpy.typing import NDArray

from aiotune.core import machine
from aiotune.core.jsonvalue import Config
from aiotune.models.codegen.assembly import Assembly, Choice
from aiotune.models.codegen.network.writing import function_name
from aiotune.models.runtime.vm import VirtualMachine

_CLEAR_GAIN = 0.985
"""A config must take less than this of the recorded winner's time, to replace it."""
_STAGE_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 2.0, 5, 40
_SHARE_OF_MEMORY = 0.1


class Contest:
    def __init__(self, assembly: Assembly, entrants: Mapping[str, Sequence[Config]]) -> None:
        """Each kernel's entrants start with its recorded winner."""
        self._assembly = assembly
        room = _SHARE_OF_MEMORY * machine.usable_memory() // max(assembly.weight_bytes, 1)
        count = max(min(max(map(len, entrants.values())), int(room)), 1)
        self._teams: list[Choice] = [
            {key: configs[at if at < len(configs) else 0] for key, configs in entrants.items()}
            for at in range(count)
        ]
        self._code = assembly.executable(self._teams[0], with_layers=False).jit()
        self._machines = [self._start(team) for team in self._teams]

    def hold(self, inputs: Sequence[NDArray[Any]]) -> tuple[Choice, float]:
        """The best choice, and the model's latency with it."""
        recorded, threads = self._teams[0], self._assembly.target.threads
        picked = self._pick_by_layer(inputs)
        kernels = self._assembly.kernels
        defaults = {key: kernels[key].default or config for key, config in recorded.items()}
        # What is best for each layer may still be worse for all, so the wholes are compared too.
        finalists: list[Choice] = [recorded]
        finalists += [one for one in (picked, defaults) if one not in finalists]
        del self._machines[1:]
        self._machines += map(self._start, finalists[1:])
        times: list[list[float]] = [[] for _ in finalists]
        for at, runner in self._turns(lambda one: one.run(inputs, threads)):
            start = time.perf_counter()
            runner.run(inputs, threads)
            times[at].append(time.perf_counter() - start)
        best = min(range(len(finalists)), key=lambda at: _relative(times[at], times[0]))
        return finalists[best], statistics.median(times[best])

    def _pick_by_layer(self, inputs: Sequence[NDArray[Any]]) -> Choice:
        digests, threads = self._assembly.functions(), self._assembly.target.threads
        times: dict[str, list[list[float]]] = {
            digest: [[] for _ in self._teams] for digest in self._assembly.catalogues
        }
        for at, runner in self._turns(lambda one: one.profile(inputs, threads)):
            totals: dict[str | None, float] = defaultdict(float)
            for name, seconds in runner.profile(inputs, threads):
                totals[digests.get(name)] += seconds
            for digest, series in times.items():
                series[at].append(totals[digest])
        picked = dict(self._teams[0])
        for digest, series in times.items():
            ratio, at = min((_relative(one, series[0]), at) for at, one in enumerate(series))
            picked[digest] = self._teams[at if ratio < _CLEAR_GAIN else 0][digest]
        return picked

    def _turns(
        self, warm_up: Callable[[VirtualMachine], object]
    ) -> Iterator[tuple[int, VirtualMachine]]:
        """Each in turn, with the caches as its own last run would leave them."""
        end = time.perf_counter() + _STAGE_SECONDS
        for number in range(_MOST_ROUNDS):
            if number >= _LEAST_ROUNDS and time.perf_counter() > end:
                return
            for at, runner in enumerate(self._machines):
                warm_up(runner)
                yield at, runner

    def _start(self, choice: Choice) -> VirtualMachine:
        for digest, catalogue in self._assembly.catalogues.items():
            name = function_name(catalogue.layer)
            function = self._assembly.layer(digest, choice[digest])[name]
            tvm_ffi.register_global_func(name, function, override=True)
        return VirtualMachine(self._code, self._assembly.weights(choice))


def _relative(times: Sequence[float], to: Sequence[float]) -> float:
    """Round by round, so that the machine's drift cancels."""
    return statistics.median(mine / max(other, 1e-9) for mine, other in zip(times, to, strict=True))
