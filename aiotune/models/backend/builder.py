"""Writes low-level TIR statement by statement, with explicit vectors, for the templates.

TVM's schedule primitives cannot express a tile of row pointers or a prefetch of the next panel,
and its usual forty passes would take longer than LLVM does.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx

from aiotune.models.codegen.vectors import Vectors, index

_POINTER = tvm.ir.PointerType(tvm.ir.PrimType("float32"), "global")
_DATA, _BYTE_OFFSET = 1, 8  # Fields of a DLTensor.
_CPU = 1
_TOO_LARGE_FOR_STACK = 512  # Floats. There they would straddle cache lines.
_UNBOUNDED = 1 << 40
_READ, _INTO_L2, _NOT_CODE = 0, 2, 1


class Memory:
    """Floats, from some address on."""

    def __init__(self, code: "Code", buffer: Any) -> None:
        self._code, self._buffer = code, buffer

    def load(self, at: Any, lanes: int, stride: int = 1) -> Any:
        if stride == 0:
            return self._code.spread(self.load(at, 1), lanes)
        return self._code.let(tirx.BufferLoad(self._buffer, [_span(at, lanes, stride)]))

    def store(self, at: Any, value: Any, lanes: int) -> None:
        self._code.add(tirx.BufferStore(self._buffer, value, [_span(at, lanes, 1)]))

    def at(self, offset: Any) -> "Memory":
        return self._code.memory(self.address(offset))

    def at_if(self, condition: Any, offset: Any, otherwise: "Memory") -> "Memory":
        if condition is True:
            return self.at(offset)
        here, there = (tirx.reinterpret("int64", one.address(0)) for one in (self, otherwise))
        chosen = tirx.Select(condition, here + index(offset) * 4, there)
        return self._code.memory(tirx.reinterpret(_POINTER, chosen))

    def prefetch(self, at: Any) -> None:
        hint = self.address(at), _READ, _INTO_L2, _NOT_CODE
        self._code.add(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", *hint)))

    def address(self, at: Any) -> Any:
        return tirx.address_of(tirx.BufferLoad(self._buffer, [index(at)]))


class Register:
    """A vector that can be assigned again."""

    def __init__(self, code: "Code", buffer: Any) -> None:
        self._code, self._buffer = code, buffer

    def get(self) -> Any:
        return self._code.let(tirx.BufferLoad(self._buffer, [0]))

    def set(self, value: Any) -> None:
        self._code.add(tirx.BufferStore(self._buffer, value, [0]))


class Code(Vectors):
    """One function. Its parameters are tensors of any shape, whose callers are trusted."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._parameters: list[Any] = []
        self._scopes: list[list[Any]] = [[]]

    def function(self, name: str) -> Any:
        body = _sequence(self._scopes[0])
        for key, value in (("device_id", 0), ("device_type", _CPU)):  # Whose pool scratch is from.
            body = tirx.AttrStmt("default", key, tirx.IntImm("int32", value), body)
        function = tirx.PrimFunc(self._parameters, body)
        return function.with_attr("global_symbol", name)

    def parameter(self) -> Memory:
        self._parameters.append(tensor := tirx.Var(f"tensor{len(self._parameters)}", "handle"))
        data = tirx.tvm_struct_get(tensor, 0, _DATA, _POINTER)
        offset = tirx.tvm_struct_get(tensor, 0, _BYTE_OFFSET, "uint64")
        return self.memory(tirx.reinterpret(_POINTER, tirx.reinterpret("uint64", data) + offset))

    def add(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def let(self, value: Any) -> Any:
        if isinstance(value, int | tvm.ir.Var):
            return value
        self.add(tirx.Bind(name := tirx.Var("v", value.ty), value))
        return name

    def memory(self, address: Any) -> Memory:
        buffer = tirx.decl_buffer([index(_UNBOUNDED)], layout=None)
        self.add(tirx.DeclBuffer(buffer, data=self.let(address)))
        return Memory(self, buffer)

    def scratch(self, floats: int) -> Memory:
        """From the thread's own pool, so that all layers use the same warm memory."""
        buffer = tirx.decl_buffer([index(max(floats, _TOO_LARGE_FOR_STACK))], layout=None)
        self.add(tirx.AllocBuffer(buffer))
        # TVM tells LLVM that nothing aliases a buffer it allocates, and `at` would break that.
        return Memory(self, buffer).at(0)

    def zeros(self, floats: int, lanes: int) -> Memory:
        count = -(-floats // lanes)
        memory = self.scratch(count * lanes)
        for at in self.loop(count):
            memory.store(at * lanes, self.constant(0.0, lanes), lanes)
        return memory

    def register(self, first: Any) -> Register:
        buffer = tirx.decl_buffer([1], first.ty, layout=None)  # Small, so on the stack.
        self.add(tirx.AllocBuffer(buffer))
        register = Register(self, buffer)
        register.set(first)
        return register

    def loop(self, *bounds: Any, parallel: bool = False) -> Iterator[Any]:
        """`for i in code.loop([start,] stop)`. Python runs the body once, to write it down."""
        start, stop = (0, *bounds)[-2:]
        count = stop - start
        if isinstance(count, int) and count < 1:
            return
        if isinstance(count, int) and count == 1:
            yield start
            return
        self._scopes.append([])
        shared = parallel and self._threads > 1
        counter = tirx.Var("i", "int64")
        yield counter if isinstance(start, int) and not start else self.let(counter + start)
        kind = tirx.ForKind.PARALLEL if shared else tirx.ForKind.SERIAL
        body = _sequence(self._scopes.pop())
        self.add(tirx.For(counter, index(0), index(count), kind, body))

    def when(self, condition: Any) -> Iterator[None]:
        """`for _ in code.when(condition)`, which may be known already."""
        if condition is True:
            yield
        elif condition is not False:
            self._scopes.append([])
            yield
            body = _sequence(self._scopes.pop())
            self.add(tirx.IfThenElse(condition, body, None))


def _span(at: Any, lanes: int, stride: int) -> Any:
    return index(at) if lanes == 1 else tirx.Ramp(index(at), index(stride), lanes)


def _sequence(statements: Sequence[Any]) -> Any:
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)
