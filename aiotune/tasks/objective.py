"""A task whose cost is the number that a function returns."""

from collections.abc import Callable, Coroutine
from typing import Any, Unpack

from aiotune.process.parcel import Parcel
from aiotune.tasks import scoring
from aiotune.tasks.callables import name_of, require_parameters
from aiotune.tasks.fingerprint import digest, python_version
from aiotune.tasks.task import KnobOptions, KnobTask, Plan, SpaceLike
from aiotune.worker.objective import ObjectiveBench


class Objective(KnobTask):
    """Minimises, or maximises, what `fn(**config)` returns. `fn` may be `async`.

    It is called once per config, several at a time. With `noisy=True` it is sampled like a timing
    instead: alone, and the more often the closer it is to the best. `fn` may return a dict of
    metrics, with `objective` saying how the cost follows from them.
    """

    timed = clocked = False

    def __init__(
        self,
        fn: Callable[..., Any],
        space: SpaceLike,
        *,
        noisy: bool = False,
        **options: Unpack[KnobOptions],
    ) -> None:
        super().__init__(space, name_of(fn), **options)
        require_parameters(fn, self.name, 0, self.space.knobs)
        self._function = fn
        self.noisy = bool(noisy)

    def plan(self) -> Plan:
        bench = ObjectiveBench(
            self._function, self.maximize, self.noisy, self._scoring, _run_coroutine
        )
        fingerprint = {
            "source": digest(self._function),
            "options": digest((self.maximize, self.noisy)),
            "toolchain": python_version(),
            **scoring.fingerprint(self._scoring),
        }
        return Plan(self.name, fingerprint, Parcel.of(bench, "The task"), alone=self.noisy)


def _run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    import asyncio  # Most workers never need it.

    return asyncio.run(coroutine)
