"""The task behind `autotune`: one function, whose arguments come from a call of it."""

import contextlib
import copy
import functools
import pickle
import sys
import types
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, Self, Unpack

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.measure.arg_roles import is_tensor
from aiotune.process import triton_kernels
from aiotune.process.payload import Payload
from aiotune.search.protocols import SearchSpace
from aiotune.space.space import Space
from aiotune.tasks.device import discovery
from aiotune.tasks.fingerprint import digest, python_version, survey
from aiotune.tasks.python import jit
from aiotune.tasks.python.gpu_timer import is_cupy_array
from aiotune.tasks.python.task import Function, knob_texts
from aiotune.tasks.python.torch_mode import TorchMode
from aiotune.tasks.task import KernelOptions, Plan, SpaceLike
from aiotune.tasks.workloads import parent_of

if TYPE_CHECKING:
    from aiotune.tasks.python.call_harness import UserCall


class CallTask(Function):
    """The task for one call. Its fingerprint holds the code, and no argument's value.

    The digests are taken once, so a global that the function changes does not outdate its records.
    """

    def __init__(
        self,
        code: object,
        space: SpaceLike,
        *,
        reference: Callable[..., Any] | None = None,
        scratch: Collection[str] = (),
        device: discovery.DeviceSelector = None,
        **options: Unpack[KernelOptions],
    ) -> None:
        """`code` is all that its results depend on."""
        super().__init__(lambda **config: None, space, device=device, **options)
        self._unboxed_reference, self._scratch = reference, sorted(scratch)
        source, reach = survey(code, knob_texts(self.space), portable=True)
        self._jits = jit.jits_of(reach)
        self._definitions = [*filter(triton_kernels.is_definition, reach.values)]
        check = reference, options.get("default"), self._rtol, self._atol, self._scratch
        self._code_parts = {
            "source": source,
            "check": survey(check, portable=True)[0],
            "space": self.space_digest(),
        }
        self.argument_types = ""
        """Calls that differ in this are tuned apart, though they have one workload."""

    @property
    def identity(self) -> dict[str, str]:
        """The parts of a fingerprint that a recorded winner must match to be served."""
        return self._code_parts | {"dtypes": digest(self.argument_types)}

    @property
    def device_name(self) -> str:
        if self._device is None:
            return machine.cpu_name()
        return discovery.find("cuda", self._device)[0].name

    def use_gpu_of(self, values: Iterable[Any]) -> None:
        """Unless a device was given, take the NVIDIA GPU that holds these arguments, if any."""
        indices = (index for index in map(_gpu_index, values) if index is not None)
        if self._device is None and (index := next(indices, None)) is not None:
            with contextlib.suppress(InputError):  # Listing GPUs needs cuda-bindings.
                discovery.find("cuda", index)
                self._device = index

    def narrow(self, space: Space) -> None:
        """Search only this part of the space. Its records are still those of the whole."""
        self.space = space
        if self.default is not None and self.default not in space:
            self.default = None

    def for_call(self, call: "UserCall") -> Self:
        """A task that holds a copy of the call's arguments as they are now.

        All is pickled here. In another thread, that would wait for the import of the user's module,
        which may be the very thing that waits for this call.
        """
        from aiotune.tasks.python.call_harness import Callee, CallHarness
        from aiotune.tasks.python.tf32 import may_use_tf32

        task = copy.copy(self)
        task._args = call.boxes()
        task._reference = self._unboxed_reference and Callee(self._unboxed_reference, call.keywords)
        uses_tf32 = may_use_tf32([*self._definitions, *call.values])
        task._by_events = task._is_for_gpu(self._jits)
        traits = self._jits, uses_tf32, task._by_events, TorchMode.current()
        harness = CallHarness(call, self._scratch, task._check_spec(), *traits)
        what = f"The call of {self.name}"
        try:
            task._harness = Payload.of(harness, what)
        except InputError:
            # If an argument is at fault, this error names it, and not its place in the harness.
            by_name = dict(zip(call.names, call.values, strict=True))
            Payload.of(types.SimpleNamespace(**by_name), what)
            raise
        task._args = ()
        task._pickled_space = Payload.of(super().search_space(), "The space").pickled
        return task

    def with_default(self, default: Config) -> Self:
        task = copy.copy(self)
        task.default = default
        return task

    _harness: Payload
    _by_events: bool
    _pickled_space: bytes

    def plan(self) -> Plan:
        fingerprint = self.identity | {"toolchain": python_version()}
        return self._plan_with_jits(fingerprint, self._harness, self._jits, self._by_events)

    def search_space(self) -> Callable[[], SearchSpace]:
        return functools.partial(_load_space, self._pickled_space)

    def require_valid_config(self) -> None:
        """Raise, naming the constraints, if the workload allows no config."""
        super().search_space()

    def space_digest(self) -> str:
        parts = getattr(parent_of(self), "_code_parts", {})
        return parts.get("space") or super().space_digest()

    def how_to_check(self) -> str:
        return "return a result, or write it into an argument,"


def _gpu_index(value: Any) -> int | None:
    if is_cupy_array(value):
        return int(value.device.id)
    if type(value).__name__ == "TensorDescriptor":
        value = value.base
    is_on_gpu = is_tensor(value) and value.is_cuda and not sys.modules["torch"].version.hip
    return int(value.device.index) if is_on_gpu else None


def _load_space(pickled: bytes) -> SearchSpace:
    space: SearchSpace = pickle.loads(pickled)()
    return space
