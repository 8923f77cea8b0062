"""A kernel's generated schedules, as the search sees them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from aiotune.core.jsonvalue import Config
from aiotune.models.tvm.compiler.prim_func import anchor_of, work_of
from aiotune.models.tvm.compiler.sketches import Sketches
from aiotune.models.tvm.features import COLUMNS, CpuResources, sketch_features
from aiotune.search.protocols import Features

SchedulePoint = tuple[int, ...]

_SAMPLING_TRIES = 50


class ScheduleSpace:
    """Moves among the sketches' decisions in plain Python. Only `validate` pays for TVM."""

    initial_points = ()

    def __init__(
        self,
        ir: str,
        spec: dict[str, Any],
        schedule: Callable[[Any], Any] | None = None,
        rules: Callable[[], Any] | None = None,
    ) -> None:
        self.sketches = Sketches(ir, spec, schedule, rules)
        self.work = work_of(self.sketches.module)
        self._anchor = anchor_of(self.sketches.module)
        self._cpu = None
        if spec["kind"] == "llvm":
            bits = tvm.target.codegen.llvm_get_vector_width(self.sketches.target)
            self._cpu = CpuResources(bits // 8, 16 if bits == 256 else 32, spec["num-cores"])
        self._validated: dict[SchedulePoint, SchedulePoint | None] = {}
        self._by_program: dict[int, SchedulePoint] = {}

    def sample_unchecked(self, n: int, rng: Random) -> list[SchedulePoint]:
        return [self._fill(rng.randrange(len(self.sketches.all)), {}, rng) for _ in range(n)]

    def mutate_unchecked(
        self, parents: Sequence[SchedulePoint], n: int, rng: Random
    ) -> list[SchedulePoint]:
        return [self._child(rng.choice(parents), rng) for _ in range(n)]

    def validate(self, draft: SchedulePoint) -> SchedulePoint | None:
        if draft not in self._validated:
            point = None
            if replayed := self.sketches.replay(draft):
                program = tvm_ffi.structural_hash(replayed[1])
                point = self._by_program.setdefault(program, replayed[0])
            self._validated[draft] = point
        return self._validated[draft]

    def sample(self, n: int, rng: Random) -> list[SchedulePoint]:
        drafts = (self.sample_unchecked(1, rng)[0] for _ in range(n * _SAMPLING_TRIES))
        return list(itertools.islice(filter(None, map(self.validate, drafts)), n))

    def mutate(self, parents: Sequence[SchedulePoint], rng: Random) -> list[SchedulePoint]:
        return list(filter(None, (self.validate(self._child(parent, rng)) for parent in parents)))

    def walk(self) -> Iterator[SchedulePoint]:
        seen = set()
        for number, sketch in enumerate(self.sketches.all):
            for values in itertools.product(*(decision.every() for decision in sketch.decisions)):
                point = self.validate((number, *itertools.chain(*values)))
                if point is not None and point not in seen:
                    seen.add(point)
                    yield point

    def features(self, points: Sequence[SchedulePoint]) -> Features:
        rows = np.empty((len(points), COLUMNS), np.float32)
        prior = np.empty(len(points), np.float32)
        for number in {point[0] for point in points}:
            places = [at for at, point in enumerate(points) if point[0] == number]
            values = np.array([points[at] for at in places], float)
            sketch = self.sketches.all[number]
            rows[places], prior[places] = sketch_features(
                sketch, values, self._anchor, self._cpu, self.work
            )
        return Features(rows, prior)

    def to_config(self, point: SchedulePoint) -> Config:
        return self.sketches.to_config(point)

    def to_point(self, config: Config) -> SchedulePoint | None:
        return self.sketches.to_point(config)

    def _fill(self, number: int, kept: dict[Any, Sequence[int]], rng: Random) -> SchedulePoint:
        point = [number]
        for decision in self.sketches.all[number].decisions:
            point += kept.get(decision) or decision.draw(rng)
        return tuple(point)

    def _child(self, parent: SchedulePoint, rng: Random) -> SchedulePoint:
        """Change one or two decisions; or the sketch, keeping the decisions that both have."""
        sketch = self.sketches.all[parent[0]]
        if not sketch.open_decisions or rng.random() < 0.1:
            kept = {
                decision: parent[span]
                for decision, span in zip(sketch.decisions, sketch.spans, strict=True)
            }
            return self._fill(rng.randrange(len(self.sketches.all)), dict(kept), rng)
        child = list(parent)
        for _ in range(1 if rng.random() < 0.6 else 2):
            decision, span = rng.choice(sketch.open_decisions)
            if any(value != 1 for value in child[span]) or decision.width == 1:
                child[span] = decision.mutate_unchecked(child[span], rng)
        return tuple(child)
