"""A task that times a Python function."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from aiotune.errors import InputError
from aiotune.process.parcel import Parcel
from aiotune.tasks import devices, triton_kernels
from aiotune.tasks.callables import name_of, require_parameters
from aiotune.tasks.fingerprint import digest, python_version
from aiotune.tasks.kernel import Args, Kernel, KernelOptions
from aiotune.tasks.task import Plan, SpaceLike
from aiotune.tasks.winning import admitted


class Function(Kernel):
    """Times `fn(*args, **config)`, and checks its outputs or else its return value.

    A candidate's first call is checked but never timed, so a JIT's compile time is not counted.
    Work that it queues on a GPU through PyTorch, Triton or CuPy is waited for. `device` says which
    CUDA devices it is to use.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        space: SpaceLike,
        *,
        args: Args = (),
        reference: Callable[..., Any] | None = None,
        device: devices.Wish = None,
        **options: Unpack[KernelOptions],
    ) -> None:
        super().__init__(space, name_of(fn), args, reference, **options)
        deferred = (inspect.iscoroutinefunction, inspect.isgeneratorfunction)
        if any(test(fn) for test in (*deferred, inspect.isasyncgenfunction)):
            raise InputError(
                f"{self.name} is async or a generator, so calling it does none of its work. Wrap "
                "it in a plain function that runs it to the end."
            )
        require_parameters(fn, self.name, None if callable(args) else len(args), self.space.knobs)
        self._function = fn
        self._device = devices.require_wish(device)
        triton_kernels.make_picklable()

    def tuned(self, config: Mapping[str, Any]) -> Callable[..., Any]:
        """`fn` with its knobs set to `config`, so that it takes only what `args` stands for."""
        return functools.partial(self._function, **admitted(self, config))

    def plan(self) -> Plan:
        from aiotune.worker.function import FunctionBench

        bench = Parcel.of(FunctionBench(self._function, self._checking()), "The task")
        fingerprint = {"source": digest(self._function), "toolchain": python_version()}
        plan = Plan(self.name, fingerprint | self._fingerprint(), bench, baseline=self._baseline)
        return devices.on_cuda(plan, self._device)
