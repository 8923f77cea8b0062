"""A task's `check_args`: more inputs, on which every candidate is checked but never timed."""

import contextlib
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from aiotune.core.errors import InputError, InvalidConfig
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.measure.arg_roles import InOut, Out
from aiotune.measure.buffers import GUARD_BYTE
from aiotune.measure.dtypes import for_compiled_code
from aiotune.measure.harness import failure_of

if TYPE_CHECKING:
    from aiotune.measure.kernel_harness import KernelHarness

# What lies beside the arrays, in turn. A sum notices NaN, but a maximum needs a huge number, a
# minimum a hugely negative one, and an unsigned minimum zero.
_GUARD_BYTES = GUARD_BYTE, 0x7F, 0xFE, 0x00


class Rule(Protocol):
    def holds(self, config: Mapping[str, Any]) -> bool: ...


@dataclass(frozen=True)
class CheckCase:
    """One of `check_args`, in a harness of its own."""

    label: str
    harness: "KernelHarness"
    rules: Sequence[Rule] = ()
    """For another workload, its constraints. A config that they forbid is not meant to serve it."""

    def open(self, main: "KernelHarness") -> None:
        try:
            self.harness.example = main.arguments.given if main.compiled else None
            self.harness.open()
        except InputError as error:
            raise InputError(f"{self.label}: {error}") from None

    def run_baseline(self, config: Config, artifact: str | None) -> None:
        with self._named_in_failures():
            self.harness.run_baseline(config, artifact)
        self.check(config, artifact)

    def check(self, config: Config, artifact: str | None) -> None:
        if not all(rule.holds(config) for rule in self.rules):
            return
        with self._named_in_failures():
            candidate = self.harness.load(config, artifact)
            seconds = self.harness.verify(candidate)
            try:
                for byte in _GUARD_BYTES[1:]:
                    self.harness.fill_guards(byte)
                    self.harness.verify(candidate)
            except Failure as failure:
                if type(failure) is not Failure or failure.status is not Status.WRONG_ANSWER:
                    raise
                cause = "its answer depends on the memory beside an array, or varies between calls"
                raise Failure(failure.status, f"{cause}\n{failure}") from None
            finally:
                with contextlib.suppress(Failure):  # A device that has faulted takes no writes.
                    self.harness.fill_guards(GUARD_BYTE)
            self.harness.check_reads(artifact, seconds)

    @contextlib.contextmanager
    def _named_in_failures(self) -> Iterator[None]:
        # A crash or a timeout leaves only what the worker printed.
        os.write(2, f"Calling it on {self.label}...".encode())
        try:
            yield
        except InvalidConfig:
            raise
        except Exception as error:
            failure = failure_of(error)
            failure.args = (f"on {self.label}, {failure}",)
            raise failure from None
        os.write(2, b" passed.\n")


def like_example(given: Sequence[Any], example: Sequence[Any]) -> list[Any]:
    """Arguments with the types of the task's own, for which compiled candidates were built."""
    if len(given) != len(example):
        raise InputError(f"it has {len(given)} arguments, but args has {len(example)}.")
    converted = []
    for index, (arg, model) in enumerate(zip(given, example, strict=True)):
        widens = isinstance(arg, numbers.Integral) or not isinstance(model, numbers.Integral)
        if isinstance(arg, numbers.Real) and isinstance(model, numbers.Complex) and widens:
            kind: Any = type(model)
            with contextlib.suppress(OverflowError):
                arg = arg if kind is bool else kind(arg)
        if _type_of(arg) != _type_of(model):
            raise InputError(
                f"its argument {index} is {_type_of(arg)}, but args[{index}] is {_type_of(model)}."
            )
        converted.append(arg)
    return converted


def _type_of(arg: Any) -> str:
    value = for_compiled_code(arg.array if isinstance(arg, InOut) else arg)
    if isinstance(value, np.ndarray | Out):
        return f"an array of {value.dtype}"
    if isinstance(value, np.void):
        return f"a struct of {value.nbytes} bytes"
    if isinstance(value, numbers.Integral | np.bool_):
        return "a whole number"
    return "a complex number" if np.iscomplexobj(value) else f"of type {type(value).__name__}"
