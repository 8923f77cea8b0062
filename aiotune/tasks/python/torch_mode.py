"""Carries PyTorch's settings from the host to a worker, where they would otherwise be the usual."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

from aiotune.tasks.device.device import DEVICE_VARIABLE

_AUTOCAST_DEVICES = "cpu", "cuda"


@dataclasses.dataclass(frozen=True)
class TorchMode:
    """The settings that change what PyTorch's operators compute, and where. Dtypes are names."""

    device: str = "cpu"
    dtype: str = "float32"
    allows_tf32: bool = False
    records_gradients: bool = True
    autocast: tuple[tuple[str, str], ...] = ()
    """Each kind of device on which it is enabled, with its dtype."""

    @classmethod
    def current(cls) -> Self:
        """That of this thread."""
        if (torch := sys.modules.get("torch")) is None:
            return cls()
        usual = torch.empty(0)
        autocast = (
            (kind, _name_of(torch.get_autocast_dtype(kind)))
            for kind in _AUTOCAST_DEVICES
            if hasattr(torch, "get_autocast_dtype") and torch.is_autocast_enabled(kind)
        )
        defaults = str(usual.device), _name_of(usual.dtype), _allows_tf32(torch)
        return cls(*defaults, torch.is_grad_enabled(), tuple(autocast))

    @property
    def defaults(self) -> Self:
        """What a program sets once, without what a `with` block sets around a call."""
        return dataclasses.replace(self, records_gradients=True, autocast=())

    @property
    def is_usual(self) -> bool:
        return self == TorchMode()

    @property
    def is_on_gpu(self) -> bool:
        return self.device not in ("cpu", "meta")

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A worker serves other tasks too, so each setting is put back."""
        torch = sys.modules.get("torch")
        with contextlib.ExitStack() as stack:
            if torch is not None and not self.is_usual:
                self._enter(torch, stack)
            yield

    def applied_to(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """The usual mode adds nothing to a call, which may be timed."""
        return call if self.is_usual else self.entered()(call)

    def _enter(self, torch: Any, stack: contextlib.ExitStack) -> None:
        if self.device != "cpu":
            # A worker that has been given a GPU sees no other.
            is_given = DEVICE_VARIABLE in os.environ and self.device.startswith("cuda")
            stack.enter_context(torch.device("cuda" if is_given else self.device))
        if self.dtype != "float32":
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(getattr(torch, self.dtype))
        if self.allows_tf32 and not _allows_tf32(torch):
            allow = functools.partial(setattr, torch.backends.cuda.matmul, "allow_tf32")
            stack.callback(allow, False)
            allow(True)
        if not self.records_gradients:
            stack.enter_context(torch.no_grad())
        for kind, dtype in self.autocast:
            stack.enter_context(torch.autocast(kind, getattr(torch, dtype)))


def _allows_tf32(torch: Any) -> bool:
    """From PyTorch 2.9, reading `allow_tf32` raises if `fp32_precision` has been set."""
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
