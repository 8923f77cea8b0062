"""Writes a kernel as LLVM IR, statement by statement, with explicit vectors.

A kernel is the C function

    void kernel(void *const *arrays, const int64_t *sizes, void *shared, void *scratch,
                int64_t stage, int64_t begin, int64_t end);

Called with stage -1, it writes its plan to `shared`: the bytes of shared memory, the bytes of each
thread's scratch, the number of stages, and each stage's number of items. The runtime then runs
each stage on ranges of its items. The first 64 bytes of scratch are for a fault: its code, a
value and a bound.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.backend.values import Instructions, Value, bits, is_size, llvm_type
from aiotune.models.graph.sizes import Size, ceil_div
from aiotune.models.graph.strides import POSITION
from aiotune.models.types import Cpu

FUNCTION = "kernel"
INDEX_OUT_OF_RANGE, DIVISION_BY_ZERO = 1, 2

_LINE_BYTES, _MAX_STAGES = 64, 8
_PARAMETERS = "ptr %arrays, ptr %sizes, ptr %shared, ptr %scratch, i64 %stage, i64 %begin, i64 %end"
# The loops are vectorised and unrolled already. LLVM's own attempts would only cost time.
_LOOP_HINTS = (
    '!0 = !{!"llvm.loop.vectorize.width", i32 1}',
    '!1 = !{!"llvm.loop.interleave.count", i32 1}',
    '!2 = !{!"llvm.loop.unroll.runtime.disable"}',
)


@dataclass(frozen=True)
class Memory:
    """Elements of one dtype, from some address on. Offsets and strides count elements.

    Lanes that a `mask` leaves out are not touched, and load as 0.
    """

    code: "KernelBuilder"
    pointer: Value
    dtype: str

    def load(self, at: Any, lanes: int = 1, stride: Any = 1, mask: Value | None = None) -> Value:
        code = self.code
        if self.dtype == POSITION:
            start = code.spread(code.value(at), lanes)
            return start + code.vector(range(lanes), "int64") * stride  # type: ignore[no-any-return]
        if isinstance(stride, int) and stride == 0:
            return code.spread(self.load(at), lanes)
        if lanes > 1 and stride != 1:
            if mask is None:
                return code.join([self.load(at + lane * stride) for lane in range(lanes)])
            return self.at(at).gather(code.vector(range(lanes), "int64") * stride, mask)
        place, kind = self.address(at), llvm_type(self._stored, lanes)
        if mask is None:
            value = code.emit(f"load {kind}, {place}, align 1", self._stored, lanes)
        else:
            zero, place_text = code.constant(0, lanes, self._stored), _unaligned(place)
            value = code.call("masked.load", self._stored, lanes, place_text, mask, zero)
        return code.cast(value, self.dtype)

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        code, lanes = self.code, offsets.lanes
        if self.dtype == POSITION:
            return offsets
        if lanes == 1:
            return self.load(offsets)
        element, zero = llvm_type(self._stored), code.constant(0, lanes, self._stored)
        places = code.emit(f"getelementptr {element}, {self.pointer}, {offsets}", "ptr", lanes)
        mask = code.constant(True, lanes, "bool") if mask is None else mask
        value = code.call("masked.gather", self._stored, lanes, _unaligned(places), mask, zero)
        return code.cast(value, self.dtype)

    def store(self, at: Any, value: Value, mask: Value | None = None) -> None:
        assert value.dtype == self.dtype, (value.dtype, self.dtype)
        value, place = self.code.cast(value, self._stored), self.address(at)
        if mask is None:
            self.code.add(f"store {value}, {place}, align 1")
        else:
            self.code.add(f"call void @llvm.masked.store({value}, {_unaligned(place)}, {mask})")

    def at(self, offset: Any) -> "Memory":
        return Memory(self.code, self.address(offset), self.dtype)

    def at_if(self, condition: Any, offset: Any, otherwise: "Memory") -> "Memory":
        pointer = self.code.select(condition, self.address(offset), otherwise.pointer)
        return Memory(self.code, pointer, self.dtype)

    def seen_as(self, dtype: str) -> "Memory":
        return Memory(self.code, self.pointer, dtype)

    def prefetch(self, at: Any, cache_level: int = 2) -> None:
        """It may point anywhere."""
        hint = f"{self.address(at)}, i32 0, i32 {4 - cache_level}, i32 1"
        self.code.add(f"call void @llvm.prefetch({hint})")

    def address(self, at: Any) -> Value:
        if isinstance(at, int) and at == 0:
            return self.pointer
        element, offset = llvm_type(self._stored), self.code.value(at)
        return self.code.emit(f"getelementptr {element}, {self.pointer}, {offset}", "ptr")

    @property
    def _stored(self) -> str:
        return "uint8" if self.dtype == "bool" else self.dtype


def _unaligned(place: Value) -> str:
    """No alignment is promised, since an array may be seen as a wider type."""
    return f"{llvm_type('ptr', place.lanes)} align 1 {place.text}"


@dataclass(frozen=True)
class Register:
    """A value that can be assigned again."""

    code: "KernelBuilder"
    slot: str
    dtype: str
    lanes: int

    def get(self) -> Value:
        kind = llvm_type(self.dtype, self.lanes)
        return self.code.emit(f"load {kind}, ptr {self.slot}", self.dtype, self.lanes)

    def set(self, value: Any) -> None:
        value = self.code.spread(self.code.value(value, self.dtype), self.lanes)
        self.code.add(f"store {value}, ptr {self.slot}")


class KernelBuilder(Instructions):
    """One kernel. Python runs the body of each `for` over `stage`, `loop` and `when` once, to write
    it down. A value made inside such a body leaves it only through a register or memory."""

    def __init__(self, cpu: Cpu, symbols: Sequence[str]) -> None:
        super().__init__(symbols)
        self.cpu = cpu
        self._setup: list[str] = []
        self._planning: list[str] = []
        self._globals: list[str] = []
        self._arrays = 0
        self._bytes: dict[str, Size] = {"shared": 0, "scratch": _LINE_BYTES}
        self._stages: list[Size] = []

    def text(self) -> str:
        plan = [*self._bytes.values(), len(self._stages), *self._stages]
        body = self._lines
        self._lines = planning = [*self._planning]
        for at, size in enumerate(plan):
            self._argument("shared", "int64").store(at, self.value(size))
        self._lines = body
        lines = [
            f"define void @{FUNCTION}({_PARAMETERS}) nounwind {{",
            *self._prologue,
            "%planning = icmp slt i64 %stage, 0",
            "br i1 %planning, label %plan, label %run",
            *("plan:", *planning, "ret void"),
            *("run:", *self._setup, *body, "ret void", "}"),
        ]
        return "\n".join([*lines, *_LOOP_HINTS, *self._globals, ""])

    def add(self, statement: str) -> None:
        self._lines.append(statement)

    def barrier(self, vectors: Sequence[Value]) -> None:
        """On x86, keep LLVM from starting any later load before these vectors are computed."""
        if "avx2" in self.cpu.features:
            constraints, operands = "v," * len(vectors), ", ".join(map(str, vectors))
            self.add(
                f'call void asm sideeffect "", "{constraints}~{{memory}}"({operands}) nounwind'
            )

    def add_to_plan(self, statement: str) -> None:
        """It runs with the plan, and so before any stage does in the same process."""
        self._planning.append(statement)

    def array(self, dtype: str) -> Memory:
        """The next of the kernel's arrays."""
        name, self._arrays = f"%array{self._arrays}", self._arrays + 1
        self._setup += [
            f"{name}.at = getelementptr ptr, ptr %arrays, i64 {self._arrays - 1}",
            f"{name} = load ptr, ptr {name}.at",
        ]
        return Memory(self, Value(self, name, "ptr"), dtype)

    def scratch(self, count: Size, dtype: str = "float32") -> Memory:
        """Memory of the thread's own. All layers use the same, so it is warm."""
        return self._allocate("scratch", count, dtype)

    def shared(self, count: Size, dtype: str = "float32") -> Memory:
        """Memory through which one stage passes its results to later ones."""
        return self._allocate("shared", count, dtype)

    def table(self, values: NDArray[Any]) -> Memory:
        """A constant array in the kernel's own object."""
        data, name = np.ascontiguousarray(values).tobytes(), f"@table{len(self._globals)}"
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        content = f'c"{escaped}"' if any(data) else "zeroinitializer"
        self._globals.append(f"{name} = private constant [{len(data)} x i8] {content}, align 64")
        return Memory(self, Value(self, name, "ptr"), values.dtype.name)

    def register(self, first: Any) -> Register:
        first = self.value(first)
        slot = f"%r{next(self._numbers)}"
        self._prologue.append(f"{slot} = alloca {llvm_type(first.dtype, first.lanes)}")
        register = Register(self, slot, first.dtype, first.lanes)
        register.set(first)
        return register

    def stage(self, count: Size, chunks: "Size | None" = None) -> Iterator[Any]:
        """A loop whose turns the threads share, in so many `chunks`: by default one for each turn.

        All of a kernel's work is in its stages, and each ends before the next begins.
        """
        assert len(self._stages) < _MAX_STAGES
        chunks = count if chunks is None else self.least(chunks, count)
        self._stages.append(chunks)
        stage, begin, end = (Value(self, f"%{name}", "int64") for name in ("stage", "begin", "end"))
        for _ in self.when(self.compare("eq", stage, len(self._stages) - 1)):
            if chunks == 1:
                yield from self.loop(count)
            elif chunks == count:
                yield from self.loop(begin, end)
            else:
                shares = (
                    self.binary("udiv", at * count, self.most(chunks, 1)) for at in (begin, end)
                )
                yield from self.loop(*shares)

    def loop(self, *bounds: Any) -> Iterator[Any]:
        """`for i in code.loop([start,] stop)`."""
        start, stop = (0, *bounds)[-2:]
        count = stop - start if is_size(start) and is_size(stop) else None
        if isinstance(count, int) and count <= 1:
            yield from [start] * count
            return
        counter, number = self.register(start), next(self._numbers)
        self._lines += [f"br label %head{number}", f"head{number}:"]
        turn = counter.get()
        self._lines += [f"br {turn < stop}, label %body{number}, label %done{number}"]
        self._lines += [f"body{number}:"]
        yield turn
        counter.set(self.emit(f"add nsw {turn}, 1", "int64"))
        hints = f"!{number + len(_LOOP_HINTS)}"
        self._globals.append(f"{hints} = distinct !{{{hints}, !0, !1, !2}}")
        self._lines += [f"br label %head{number}, !llvm.loop {hints}", f"done{number}:"]

    def when(self, condition: Any) -> Iterator[None]:
        """`for _ in code.when(condition)`, which may be known already."""
        if isinstance(condition, bool):
            yield from [None] * condition
            return
        number = next(self._numbers)
        self._lines += [f"br {condition}, label %then{number}, label %done{number}"]
        self._lines += [f"then{number}:"]
        yield
        self._lines += [f"br label %done{number}", f"done{number}:"]

    def fail_if(self, flags: Value, fault: int, value: Any = 0, bound: Any = 0) -> None:
        """If any lane is flagged, record the fault with that lane's value and bound, and return."""
        for _ in self.when(self.any(flags)):
            lanes = self.vector(range(flags.lanes), "int64")
            lane = self.across(self.most, self.select(flags, lanes, 0))
            for at, item in enumerate((fault, value, bound)):
                if (item := self.cast(self.value(item), "int64")).lanes > 1:
                    item = self.emit(f"extractelement {item}, {lane}", "int64")
                self._argument("scratch", "int64").store(at, item)
            self._lines += ["ret void", f"after{next(self._numbers)}:"]

    def _argument(self, name: str, dtype: str) -> Memory:
        return Memory(self, Value(self, f"%{name}", "ptr"), dtype)

    def _allocate(self, kind: str, count: Size, dtype: str) -> Memory:
        start = self.value(self._bytes[kind])
        self._bytes[kind] += ceil_div(count * (bits(dtype) // 8), _LINE_BYTES) * _LINE_BYTES
        name = f"%{kind}{next(self._numbers)}"
        self._setup.append(f"{name} = getelementptr i8, ptr %{kind}, {start}")
        return Memory(self, Value(self, name, "ptr"), dtype)
