"""Where a program's intermediate buffers lie, by the greedy-by-size method.

Buffers are placed once, at nominal sizes. What is kept is only their order: of two that are alive
together, one lies above the other. At run time each starts where the highest of those below it
ends, so the plan is valid at every size.
"""

from dataclasses import dataclass, field

import numpy as np

from aiotune.models.graph import sizes
from aiotune.models.graph.program import Buffer, FallbackCall, LayerCall, Program

_ALIGNMENT = 64


@dataclass(eq=False)
class _Block:
    buffer: Buffer
    size: int
    last_call: int
    rivals: list["_Block"] = field(default_factory=list)
    """Those that are alive at some time when this one is."""
    offset: int | None = None


def buffers_of(call: LayerCall | FallbackCall) -> tuple[list[Buffer | None], list[Buffer | None]]:
    """What a call reads, and what it writes."""
    if isinstance(call, LayerCall):
        return call.arrays[:-1], call.arrays[-1:]
    return [buffer for buffer, _ in call.inputs], call.outputs


def plan_memory(program: Program) -> dict[Buffer, list[Buffer]]:
    """Each buffer that the runtime allocates, with those that it lies above, which come first."""
    blocks = _blocks(program)
    for block in sorted(blocks, key=lambda block: -block.size):
        block.offset = _best_gap(block)
    plan: dict[Buffer, list[Buffer]] = {}
    for block in sorted(blocks, key=lambda block: block.offset or 0):
        plan[block.buffer] = [rival.buffer for rival in block.rivals if rival.buffer in plan]
    return plan


def _blocks(program: Program) -> list[_Block]:
    ports = {buffer for _, buffer in [*program.inputs, *program.outputs]}
    blocks: dict[Buffer, _Block] = {}
    first_calls: dict[Buffer, int] = {}
    for index, call in enumerate(program.calls):
        reads, writes = buffers_of(call)
        for buffer in reads + writes:
            if buffer is None or buffer in ports or buffer.data is not None:
                continue
            if buffer not in blocks:
                size = max(sizes.nominal(buffer.elements), 1) * np.dtype(buffer.dtype).itemsize
                blocks[buffer] = _Block(buffer, size + -size % _ALIGNMENT, index)
                first_calls[buffer] = index
            blocks[buffer].last_call = index
    alive: list[_Block] = []
    for buffer, block in blocks.items():
        alive = [other for other in alive if other.last_call >= first_calls[buffer]]
        for other in alive:
            other.rivals.append(block)
            block.rivals.append(other)
        alive.append(block)
    return list(blocks.values())


def _best_gap(block: _Block) -> int:
    """The start of the smallest gap that it fits, or else the end of its rivals."""
    placed = [(rival.offset, rival.size) for rival in block.rivals if rival.offset is not None]
    end, gaps = 0, []
    for offset, size in sorted(placed):
        if offset - end >= block.size:
            gaps.append((offset - end, end))
        end = max(end, offset + size)
    return min(gaps)[1] if gaps else end
