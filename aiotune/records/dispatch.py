"""A few variants of one task, and the rule that picks among them for any workload."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotune.core import textfile
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, show
from aiotune.core.kernel_source import KernelSource
from aiotune.core.trial import KEEPS_STATE
from aiotune.records.dispatch_rule import Rule, Valid, Workload
from aiotune.records.record import TaskKey


@dataclass(frozen=True)
class Loss:
    """How much costlier the variants are, as a weighted geometric mean over workloads.

    0.05 is 5% costlier, and -0.3 is 30% cheaper. None means that there was too little to tell from.
    """

    against_best: float | None = None
    """Against the best config that is known for each workload."""
    against_default: float | None = None

    def __str__(self) -> str:
        losses = (self.against_best, "the best known"), (self.against_default, "the default")
        known = [
            f"{abs(loss):.1%} {'cheaper' if loss < 0 else 'costlier'} than {what}"
            for loss, what in losses
            if loss is not None
        ]
        return ", ".join(known) or "unknown"


class Dispatch:
    """Gives one of a few configs for any workload. It comes from a `Result` or a `Best`."""

    def __init__(
        self,
        name: str,
        rule: Rule,
        loss: Loss,
        device: str,
        *,
        unchecked: Sequence[Workload] = (),
        tasks: Sequence[TaskKey] = (),
        valid: Valid | None = None,
    ) -> None:
        self.name = name
        self.rule = rule
        self.loss = loss
        """The expected loss on workloads that were not tuned, by cross-validation."""
        self.device = device
        self.unchecked = list(unchecked)
        """The tuned workloads whose variant was never run there. Tuning for longer empties it."""
        self.tasks = list(tasks)
        """The key of each tuned workload. A file does not keep these."""
        self.records: Path | None = None
        """The records folder that it was fitted to, if any."""
        self.source: KernelSource | None = None
        """What a `CKernel` was built from. If it is None, `write` looks in `records`."""
        self.keeps_state = False
        """Whether a call with one workload was seen to break a later call with another."""
        self._valid = valid

    @property
    def keys(self) -> tuple[str, ...]:
        return self.rule.keys

    @property
    def configs(self) -> list[Config]:
        """A copy of each variant."""
        return copy.deepcopy(list(self.rule.configs))

    def get(self, workload: Mapping[str, Any]) -> Config:
        """A copy of the variant for any workload. Raises `InputError` if none is valid there."""
        return copy.deepcopy(self.rule.configs[self.rule.choose(self.name, workload, self._valid)])

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that `Best.load` reads, or one C file that builds without aiotune."""
        from aiotune.records import dispatch_file

        target = Path(path).expanduser()
        if target.suffix.lower() == ".json":
            textfile.write_text(target, dispatch_file.write([self]))
            return
        from aiotune.records.c_file import writer

        if target.suffix not in writer.SUFFIXES:
            raise InputError(f"Cannot write {target}: a dispatcher's file ends in .json or .c.")
        try:
            if self.keeps_state:
                raise InputError(
                    f"{KEEPS_STATE}. A candidate failed after it had run another workload, as a "
                    "variant would in your program. Remove that state, such as a static buffer "
                    "that the first call sizes, and tune again. If only some configs keep it, "
                    "leave those out and use a new records folder."
                )
            source = writer.find_source(self.tasks, self.records, self.source)
            text = writer.write(self.rule, self.tasks, source, target)
        except InputError as error:
            raise InputError(f"Cannot write {self.name} as C: {error}") from None
        textfile.write_text(target, [text])

    def __repr__(self) -> str:
        count = len(self.rule.configs)
        lines = [f"Dispatch of {self.name} by {', '.join(self.keys) or 'nothing'}:"]
        lines += [f"  variant {at}: {show(self.rule.configs[at])}" for at in range(count)]
        lines.append(f"  expected on unseen workloads: {self.loss}")
        if self.unchecked:
            lines.append(f"  not checked on {len(self.unchecked):,} of the tuned workloads")
        return "\n".join(lines)
