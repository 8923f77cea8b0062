"""Works out a kernel's grid, block and shared memory from a config, and checks their limits."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from aiotune.core.advice import advice
from aiotune.core.errors import InvalidConfig
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.space.expression import Formula
from aiotune.tasks.device.device import Device

_TERMS = {"opencl": ("work-items in a group", "local"), "cuda": ("threads in a block", "shared")}


@dataclass(frozen=True)
class Sizes:
    """The value of a keyword such as `block`. Each part gives a number, or a list of them."""

    keyword: str
    parts: Sequence[int | Formula]

    def __call__(self, values: Mapping[str, Any], least: int = 1) -> list[int]:
        sizes: list[Any] = []
        for part in self.parts:
            try:
                value = part if isinstance(part, int) else part(values)
            except (InvalidConfig, ArithmeticError) as error:
                raise invalid(f"{self.keyword} has no value: {error}") from None
            except Exception as error:
                reason = f"{self.keyword} raised {type(error).__name__}: {error}"
                raise Failure(Status.BUILD_ERROR, reason) from None
            sizes += value if isinstance(value, list | tuple) else [value]
        for size in sizes:
            if not (isinstance(size, numbers.Real) and least <= float(size) < 2**63) or size % 1:
                raise invalid(f"{self.keyword} holds {size!r}, not a whole number from {least} up")
        return [int(size) for size in sizes]


@dataclass(frozen=True)
class Launch:
    grid: list[int]
    """Blocks, or work-groups, in each dimension."""
    block: list[int] | None
    """None leaves it to OpenCL's driver, and then `grid` counts work-items."""
    shared: list[int]
    """Bytes: CUDA's dynamic shared memory, or each `__local` parameter's."""

    @property
    def extent(self) -> list[int]:
        """Threads in each dimension."""
        return [math.prod(pair) for pair in zip_longest(self.grid, self.block or (), fillvalue=1)]

    def require_fit(self, device: Device, max_threads: int | None = None, shared: int = 0) -> None:
        """A compiled kernel adds its own `max_threads`, and the `shared` bytes that it declares."""
        threads, memory = _TERMS[device.api]
        count = math.prod(self.block or ())
        too_many = f"{count} {threads} are more than"
        if count > device.max_threads:
            raise invalid(f"{too_many} the device's {device.max_threads}")
        if max_threads is not None and count > max_threads:
            raise invalid(f"{too_many} the {max_threads} that the device allows this kernel")
        for what, sizes, limits in (
            (threads, self.block or (), device.max_block),
            ("blocks", self.grid, device.max_grid),
        ):
            for axis, size, limit in zip("xyz", sizes, limits, strict=False):
                if size > limit:
                    raise invalid(f"{size} {what} along {axis} are more than the device's {limit}")
        if (needed := shared + sum(self.shared)) > device.max_shared:
            raise invalid(
                f"{needed} bytes of {memory} memory are more than the device's {device.max_shared}"
            )


@dataclass(frozen=True)
class LaunchGeometry:
    """How a task's launch follows from its knobs. Fingerprints hash its fields, and `Sizes`'s."""

    outer: Sizes
    """`grid`, `global_size` or `problem_size`."""
    block: Sizes | None
    divisors: Sizes | None
    shared: Sizes
    workload: Mapping[str, Any]

    def launch(self, config: Config) -> Launch:
        values = {**self.workload, **config}
        outer, block = self.outer(values), self.block(values) if self.block else []
        divisors = self.divisors(values) if self.divisors else []
        if (rank := max(map(len, (outer, block, divisors)))) > 3 or not outer:
            raise Failure(Status.BUILD_ERROR, f"a launch has 1 to 3 dimensions, not {rank}")
        outer, block = ([*sizes, 1, 1, 1][:rank] for sizes in (outer, block))
        if self.outer.keyword != "grid":
            steps = list(zip(outer, [*divisors, *block[len(divisors) :]], strict=True))
            if self.outer.keyword == "global_size" and any(size % step for size, step in steps):
                keyword = advice("problem_size=", "problem_size=", "ProblemSize")
                raise invalid(
                    f"local_size {block} does not divide global_size {outer}\n{keyword} rounds "
                    "up, for a kernel that checks its bounds."
                )
            outer = [-(-size // step) for size, step in steps]
        return Launch(outer, block if self.block else None, self.shared(values, least=0))


def invalid(reason: str) -> Failure:
    return Failure(Status.INVALID, reason)
