"""TVM's sketches of one kernel, and the schedule that a config stands for."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import tvm
from tvm.s_tir import Schedule, meta_schedule
from tvm.s_tir.schedule import Trace

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.models.tvm.compiler import load_intrinsics
from aiotune.models.tvm.sketch import (
    AT_ROOT,
    INLINED,
    ChoiceDecision,
    Decision,
    Sketch,
    TileDecision,
)
from aiotune.records.formats.metaschedule import TRACE

_TILES = ("SamplePerfectTile", "SamplePartitionedTile")
_SAMPLES = (*_TILES, "SampleCategorical", "SampleComputeLocation")
_TENSOR_CORE_TYPES = ("float16", "int8")


class Sketches:
    """The same kernel, target and rules give the same sketches in every process."""

    def __init__(
        self,
        ir: str,
        spec: dict[str, Any],
        schedule: Callable[[Any], Any] | None,
        rules: Callable[[], Any] | None,
    ) -> None:
        self.module = tvm.ir.load_json(ir)
        self.target = tvm.target.Target(spec)
        # TVM's rules for tensor cores leave a kernel of other types as it is.
        is_custom = schedule is not None or rules is not None
        tensor_cores = is_custom or any(dtype in ir for dtype in _TENSOR_CORE_TYPES)
        load_intrinsics(self.target, tensor_cores=tensor_cores)
        generators = meta_schedule.space_generator
        try:
            if schedule is not None:
                generator = generators.ScheduleFn(schedule)
            elif spec["kind"] == "cuda" and not tensor_cores:
                # Unless all three are given, TVM makes the target's rules too.
                generator = generators.PostOrderApply(
                    sch_rules="cuda", postprocs="cuda", mutator_probs="cuda"
                )
            else:
                generator = generators.PostOrderApply(sch_rules=rules() if rules else "from-target")
            self._context = meta_schedule.TuneContext(
                self.module,
                target=self.target,
                space_generator=generator,
                rand_state=1,
                num_threads=1,
            )
            self._traces = [
                schedule.trace.simplified(True)
                for schedule in self._context.generate_design_space()
            ]
        except Exception as error:
            who = "its schedule function" if schedule else "its rules" if rules else "TVM's rules"
            reason = shorten(str(error), 1000)
            raise InputError(f"{who} failed: {type(error).__name__}: {reason}") from None
        self.all = [self._analyse(trace) for trace in self._traces]

    def replay(self, point: Sequence[int]) -> tuple[tuple[int, ...], Any] | None:
        """The point as TVM repaired it, and its module. None if TVM rejects it."""
        replayed = self._replay(point)
        return replayed and (replayed[0], replayed[1].mod)

    def _replay(self, point: Sequence[int]) -> tuple[tuple[int, ...], Any] | None:
        sketch = self.all[point[0]]
        upcoming = zip(sketch.decisions, sketch.spans, strict=True)

        def decide(step: Any, inputs: Any, attributes: Any, earlier: Any) -> Any:
            if step.kind.name not in _SAMPLES:
                return earlier
            decision, span = next(upcoming)
            if isinstance(decision, TileDecision):
                return list(point[span])
            (value,) = point[span]
            return value if decision.is_location else decision.options.index(value)

        schedule = Schedule(self.module, seed=1, error_render_level="none")
        try:
            self._traces[point[0]].apply_to_schedule(schedule, True, decide)
            repaired = (point[0], *_read_back(schedule.trace, sketch))
            schedule.enter_postproc()
            valid = all(step.apply(schedule) for step in self._context.space_generator.postprocs)
        except (RuntimeError, ValueError):
            return None
        return (repaired, schedule) if valid else None

    def build(self, config: Config) -> Any:
        """The scheduled module, or None if the config is not a valid one."""
        schedule = self.schedule(config)
        return None if schedule is None else schedule.mod

    def schedule(self, config: Config) -> Any:
        """An imported trace is applied as it is, since other rules than ours may have made it."""
        if TRACE in config:
            schedule = Schedule(self.module, seed=1, error_render_level="none")
            try:
                Trace.apply_json_to_schedule(config[TRACE], schedule)
            except (RuntimeError, ValueError, TypeError):
                return None
            return schedule
        point = self.to_point(config)
        replayed = None if point is None else self._replay(point)
        return replayed and replayed[1]

    def to_config(self, point: Sequence[int]) -> Config:
        decisions = self.all[point[0]].open_decisions
        return {"sketch": point[0]} | {
            decision.name: decision.to_json(point[span]) for decision, span in decisions
        }

    def to_point(self, config: Config) -> tuple[int, ...] | None:
        if TRACE in config:
            return self._point_of_trace(*config[TRACE])
        if config.get("sketch") not in range(len(self.all)):
            return None
        point = [config["sketch"]]
        for decision in self.all[point[0]].decisions:
            value = config.get(decision.name) if decision.is_open else next(decision.every())
            values = list(value) if isinstance(value, list) else [value]
            if len(values) != decision.width or not all(type(item) is int for item in values):
                return None
            point += values
        return tuple(point)

    def _point_of_trace(self, steps: list[Any], made: list[Any]) -> tuple[int, ...] | None:
        """If it is of one of our sketches, so that an imported database can guide the search."""
        try:
            point = [self._outlines.index(_outline(steps))]
            for decision, (at, value) in zip(
                self.all[point[0]].decisions, sorted(made), strict=True
            ):
                if isinstance(decision, TileDecision):
                    point += value
                else:
                    point.append(value if decision.is_location else steps[at][2][0][value])
            return self.to_point(self.to_config(point))
        except (ValueError, TypeError, LookupError):
            return None

    @functools.cached_property
    def _outlines(self) -> list[list[Any]]:
        return [_outline(trace.as_json()[0]) for trace in self._traces]

    def _analyse(self, trace: Any) -> Sketch:
        """Replay a sketch once, to see what each of its decisions is about."""
        sketch, schedule = Sketch(), Schedule(self.module, seed=1)
        names: Counter[str] = Counter(["sketch"])
        uses = [step for step in trace.insts if step.kind.name == "Annotate"]

        def name(wanted: str) -> str:
            names[wanted] += 1
            return wanted if names[wanted] == 1 else f"{wanted}_{names[wanted]}"

        def decision_of(step: Any, inputs: Any, attributes: Any) -> Decision:
            if step.kind.name in _TILES:
                loop = schedule.get(inputs[0])
                limit = int(attributes[1]) if step.kind.name == _TILES[0] else -1
                extent = int(loop.extent)
                innermost = limit if limit > 0 and attributes[0] > 1 else extent
                return TileDecision(
                    name(str(loop.loop_var.name)), extent, int(attributes[0]), innermost
                )
            if step.kind.name == "SampleCategorical":
                keys = (use.attrs[0] for use in uses if step.outputs[0].same_as(use.inputs[1]))
                key = str(next(keys, "choice")).rpartition(".")[2].removesuffix("_explicit")
                return ChoiceDecision(name(key), tuple(map(int, attributes[0])), is_location=False)
            consumers = schedule.get_consumers(inputs[0])
            depth = len(schedule.get_loops(consumers[0])) if consumers else 0
            title = f"{schedule.get(inputs[0]).name_hint}_at"
            return ChoiceDecision(name(title), (INLINED, AT_ROOT, *range(depth)), is_location=True)

        def note(step: Any, inputs: Any, attributes: Any, earlier: Any) -> Any:
            kind = str(step.kind.name)
            sketch.steps[kind] += 1
            if kind in _SAMPLES:
                sketch.decisions.append(decision_of(step, inputs, attributes))
            elif (
                kind == "Annotate"
                and attributes[0].endswith("tiling_structure")
                and not sketch.tiling
            ):
                sketch.tiling, sketch.first_tile = str(inputs[1]), len(sketch.decisions)
            elif kind == "ReverseComputeAt":
                loop, depth = schedule.get_sref(inputs[1]), 0
                while (loop := loop.parent).parent is not None:
                    depth += 1
                sketch.fused_under = depth
            return earlier

        trace.apply_to_schedule(schedule, True, note)
        return sketch


def _outline(steps: Sequence[Any]) -> list[Any]:
    """Which steps a trace takes on which loops, before its post-processing."""
    own = takewhile(lambda step: step[0] != "EnterPostproc", steps)
    return [
        (str(kind), [str(value) for value in inputs if isinstance(value, str)])
        for kind, inputs, *_ in own
    ]


def _read_back(trace: Any, sketch: Sketch) -> list[int]:
    """TVM repairs a tile or a location that does not fit, and says nothing."""
    values: list[int] = []
    steps = (step for step in trace.insts if step.kind.name in _SAMPLES)
    for step, decision in zip(steps, sketch.decisions, strict=True):
        made = trace.get_decision(step)
        if isinstance(decision, TileDecision):
            values += map(int, made)
        else:
            values.append(int(made) if decision.is_location else decision.options[int(made)])
    return values
