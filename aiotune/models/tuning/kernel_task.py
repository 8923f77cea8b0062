"""What the tasks of a model share, whether their space is a template's or a generated one."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import canonical
from aiotune.measure.harness import Harness
from aiotune.models.runtime.extra import TVM_VERSION
from aiotune.models.tuning.worker_objects import WorkerObject
from aiotune.models.types import Kernel, Target
from aiotune.process.payload import Payload
from aiotune.tasks.c import toolchain
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.device import discovery
from aiotune.tasks.fingerprint import dependencies_of, digest
from aiotune.tasks.task import Plan, Task, TaskOptions


class KernelTask(Task):
    model_sizes: str | None = None
    """The open sizes of its model that were tuned for, as a user is told them."""

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        generator: str,
        rules: object,
        **options: Unpack[TaskOptions],
    ) -> None:
        tensors = list(map(str, kernel.tensors))
        workload: dict[str, Any] = {"tensors": tensors, "target": target.label}
        if not target.is_gpu:
            workload["threads"] = target.threads
        if options.get("workloads") is None:
            options["workload"] = workload | dict(options.get("workload") or {})
        options.setdefault("flops", kernel.flops)
        super().__init__(kernel.operators, **options)
        self.family = kernel.family
        self.kernel, self.target = kernel, target
        self._generator, self._rules = generator, rules
        self._made_on = machine.cpu_name()

    @property
    def identity(self) -> dict[str, str]:
        """What a recorded config must share with this task to mean the same code."""
        return {
            "source": self.kernel.digest,
            "rules": digest(self._rules, counted=("tvm", "tvm_ffi")),
            "target": digest(canonical(self.target.spec)),
            "toolchain": f"TVM {TVM_VERSION}, {self._generator}",
        }

    def dependencies(self) -> list[Dependencies]:
        return [dependencies_of(self._rules)]

    @property
    @abstractmethod
    def conditions(self) -> dict[str, str]:
        """What else its timings depend on."""

    @property
    def device_name(self) -> str | None:
        """The board or GPU that it is timed on, or None for this machine's CPU."""
        return self.target.board.name if self.target.board else self.target.gpu_name

    def plan_with(
        self, harness: Harness, builder: Callable[[Sequence[str]], WorkerObject], **fields: Any
    ) -> Plan:
        """`builder` is given the linker's command, and describes the build worker's object."""
        board = self.target.board
        if board is None:
            self._require_runnable()
        compiler = [board.compiler] if board and board.compiler else None
        linker = toolchain.find(compiler, cplusplus=False).command
        return self._plan(
            self.identity | self.conditions,
            Payload.of(harness, "The task"),
            builder=Payload.of(builder(linker), "The task"),
            device=self.device_name,
            devices=discovery.cuda_devices_named(name) if (name := self.target.gpu_name) else (),
            reserves=board is not None,
            **fields,
        )

    def _require_runnable(self) -> None:
        target, why_not = self.target, self.target.unsupported_reason
        if self._made_on != machine.cpu_name():  # As on a worker of a cluster.
            from aiotune.models.backend.host_support import unsupported_reason

            why_not = unsupported_reason(target.spec)
        if why_not is not None:
            raise InputError(
                f"Cannot tune for {target.label} here: {why_not}. Tune on such a machine, and "
                "copy its records here to compile; or reach one with --rpc-tracker and --rpc-key."
            )
        if target.threads > (cores := machine.usable_cores()):
            raise InputError(
                f"Cannot time {target.threads} threads on this machine's {cores} cores."
            )
