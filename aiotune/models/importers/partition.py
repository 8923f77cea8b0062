"""Groups the operators that no reader claims into as few pieces as the heavy ones allow.

Each step gets a stage, and the declined steps of one stage are one piece. The stage rises only
across a heavy step of ours. A cheap step of ours between two steps of a piece is repeated in it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from aiotune.core.errors import InputError
from aiotune.models.graph.nodes import Node
from aiotune.models.graph.program import Piece, Port
from aiotune.models.importers.inputs import dtype_of
from aiotune.models.importers.reader import STORABLE, constant_value
from aiotune.models.importers.steps import Step, live_steps
from aiotune.models.importers.translation import Translation

_HEAVY = ("dense", "conv2d", "matmul", "attention")
_Item = TypeVar("_Item")


class Partition:
    """Connects the translation's `result` nodes to the pieces that compute them."""

    def __init__(self, translation: Translation) -> None:
        self._values, self._sizes = translation.values, translation.context.elements
        self._declared = {value.name: value for value in self._values.model.graph.outputs}
        self._steps, _ = live_steps(translation.steps, self._declared)
        self._producers = {name: step for step in self._steps for name in step.outputs}
        self.outputs = {name: self._output(name) for name in self._declared}
        self.pieces: list[Piece] = []
        self.declined: list[Step] = []
        """The steps that no reader claimed and that the outputs need."""
        if any(step.declined for step in self._steps):
            self._stages, self._heavy = self._assign_stages()
            self._make_pieces()

    def _output(self, name: str) -> Node:
        if self._can_be_fed(name):
            return self._values.nodes[name]
        if name not in self._producers:
            raise InputError(f"its output {name!r} is no tensor of numbers, and is not computed.")
        producer = self._producers[name]
        producer.declined = producer.declined or "its result is no tensor of numbers"
        return Node("result", [], (), None, dtype_of(self._declared[name]), name)

    def _sources(self, step: Step) -> list[Step]:
        """The steps whose results it waits for. Constants and sizes are there from the start."""
        return [
            self._producers[name]
            for name in step.inputs
            if name in self._producers and not self._is_known(name)
        ]

    def _is_known(self, name: str) -> bool:
        node = self._values.nodes.get(name)
        return node is not None and (node in self._sizes or constant_value(node) is not None)

    def _heavy_steps(self) -> set[Step]:
        """Those whose readers made a convolution or a product."""
        nodes, heavy = self._values.nodes, set()
        earlier: set[Node] = set()
        for step in self._steps:
            results = {nodes[name] for name in step.outputs if name in nodes} - earlier
            made = _reachable(results, lambda node: set(node.inputs) - earlier)
            earlier.update(made)
            if not step.declined and any(node.op in _HEAVY for node in made):
                heavy.add(step)
        return heavy

    def _assign_stages(self) -> tuple[dict[Step, int], set[Step]]:
        """Each step's stage, 0 if it needs no piece; and the heavy steps that stay ours."""
        sources = {step: self._sources(step) for step in self._steps}
        # A hidden value cannot leave its piece, so its producer also waits for its users.
        for step in self._steps:
            for name in step.inputs:
                if name not in self._values.nodes and name in self._producers:
                    sources[self._producers[name]].append(step)
        heavy = self._heavy_steps()
        users: dict[Step, list[Step]] = {step: [] for step in self._steps}
        for step, waited in sources.items():
            for source in waited:
                users[source].append(step)
        # A heavy step on a cycle lies between a hidden value and its user, and has to join them.
        seen: set[Step] = set()
        for step in self._steps:
            if step not in seen and any(name in self._values.hidden for name in step.outputs):
                cycle = _reachable([step], sources.__getitem__)
                cycle &= _reachable([step], users.__getitem__)
                heavy -= cycle
                seen |= cycle
        stages = {step: int(bool(step.declined)) for step in self._steps}
        is_settled = False
        while not is_settled:
            is_settled = True
            for step in (*self._steps, *reversed(self._steps)):
                latest = max((stages[source] for source in sources[step]), default=0)
                latest += bool(latest and step in heavy)
                if latest > stages[step]:
                    stages[step], is_settled = latest, False
        return stages, heavy

    def _make_pieces(self) -> None:
        """From the last to the first, so that each knows which of its results are used."""
        needed = _reachable(self.outputs.values(), lambda node: node.inputs)
        for stage in sorted(set(self._stages.values()) - {0}, reverse=True):
            results = {
                node.name: node
                for node in needed
                if node.op == "result" and self._stages[self._producers[node.name]] == stage
            }
            if not results:
                continue
            steps = self._members(stage, [self._producers[name] for name in results])
            names = [name for step in steps for name in step.outputs if name in results]
            source, inputs = self._values.extract(steps, names)
            ports = [self._port(results[name]) for name in names]
            declined = [step for step in steps if step.declined]
            piece = Piece(source.model, dict(source.weights), inputs, ports, [*map(str, steps)])
            call = Node("fallback", [self._values.nodes[name] for name in inputs], (), piece)
            for at, name in enumerate(names):
                results[name].inputs, results[name].detail = [call], at
            needed |= _reachable(call.inputs, lambda node: node.inputs)
            self.pieces.insert(0, piece)
            self.declined[:0] = declined

    def _port(self, result: Node) -> Port:
        shape = result.shape if self._can_be_fed(result.name) else None
        return Port(result.name, result.dtype, shape)

    def _members(self, stage: int, last: Sequence[Step]) -> list[Step]:
        """The steps of a piece, in order: all of its stage that lie between its declined steps."""
        inside: set[Step] = set()
        for step in self._steps:
            may_join = self._stages[step] == stage and step not in self._heavy
            if may_join and (step.declined or not inside.isdisjoint(self._sources(step))):
                inside.add(step)

        def repeated(step: Step) -> list[Step]:
            return [
                self._producers[name]
                for name in step.inputs
                if name in self._producers
                and not self._is_known(name)
                and (self._producers[name] in inside or not self._can_be_fed(name))
            ]

        members = _reachable(last, repeated)
        return [step for step in self._steps if step in members]

    def _can_be_fed(self, name: str) -> bool:
        node = self._values.nodes.get(name)
        return node is not None and node.dtype in STORABLE


def _reachable(
    roots: Iterable[_Item], neighbours: Callable[[_Item], Iterable[_Item]]
) -> set[_Item]:
    found = set(roots)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found
