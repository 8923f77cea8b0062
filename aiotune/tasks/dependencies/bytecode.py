"""Reads from bytecode what code imports, names and calls, by symbolic execution of its stack.

Bytecode is used as the text of a notebook's function, or of one sent to a cluster, is not at hand.
"""

import dis
import functools
import inspect
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from aiotune.process.closure_vars import codes_in

TOP_LEVEL = "<module>"

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_ATTRIBUTE_USES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_NO_FALL_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RAISE_VARARGS", "RERAISE")
_ACCUMULATORS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "DICT_MERGE", "DICT_UPDATE")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


@dataclass(frozen=True, eq=False)
class AbstractValue:
    """A symbolic value. Its `kind` says what `value` and `parts` hold.

    constant: the value. variable, attribute: the name, and for the latter the object. parameter:
    the function's key, the position and the name. call: the keywords, then the callee and the
    arguments; `*` and `**` are the keywords of those that are unpacked.
    union: any of the parts. An operator (`+`, `/`, `%`): its operands.
    """

    kind: str
    value: Any = None
    parts: tuple["AbstractValue", ...] = ()


UNKNOWN = AbstractValue("constant")
_NULL = AbstractValue("constant")


@dataclass
class CodeFacts:
    """What a code object, with all those inside it, does."""

    names: set[str] = field(default_factory=set)
    chains: list[list[str]] = field(default_factory=list)
    """Each use of a global or closure variable, with the attributes that are taken of it."""
    imports: list[str] = field(default_factory=list)
    """Absolute names. Those that follow `from` may name members and not modules."""
    calls: list[tuple[str, AbstractValue]] = field(default_factory=list)
    """Each call, with the key of the function that makes it."""
    bindings: list[tuple[object, AbstractValue]] = field(default_factory=list)
    """What is assigned to a name, or under `("return", key)` returned by a function."""
    functions: set[str] = field(default_factory=set)


def function_key(code: CodeType) -> str:
    """The name by which code is called. A constructor has that of its class."""
    if code.co_name == "__init__":
        return _class_name(code)
    if code.co_name == TOP_LEVEL:
        return TOP_LEVEL
    anonymous = code.co_name.startswith("<")
    return f"<{code.co_filename}:{code.co_firstlineno}>" if anonymous else code.co_name


def cell_key(code: CodeType, name: str) -> tuple[str, str]:
    """Closure variables are shared within the outermost function."""
    return code.co_qualname.partition(".<locals>")[0], name


def facts_of(code: CodeType, module: str, package: str) -> CodeFacts:
    return _cached_facts(code, code.co_filename, module, package)


@functools.lru_cache(4096)
def _cached_facts(code: CodeType, file: str, module: str, package: str) -> CodeFacts:
    facts = CodeFacts()
    known = {"__file__": file, "__name__": module, "__package__": package}
    for inner in codes_in(code):
        facts.names.update(inner.co_names)
        facts.names.update(text for text in inner.co_consts if isinstance(text, str))
        facts.functions.add(function_key(inner))
        _Interpreter(inner, facts, known).run()
    return facts


def absolute_name(name: str, package: str) -> str:
    """Resolve the leading dots of a relative import."""
    rest = name.lstrip(".")
    if rest == name:
        return name
    base = package.rsplit(".", len(name) - len(rest) - 1)[0]
    return f"{base}.{rest}".rstrip(".")


def _class_name(code: CodeType) -> str:
    return code.co_qualname.rpartition(".")[0].rpartition(".")[2]


def _union(*terms: AbstractValue) -> AbstractValue:
    return terms[0] if len(set(terms)) == 1 else AbstractValue("union", None, terms)


class _Interpreter:
    """One pass, in which branches are merged where they meet and loops run once."""

    def __init__(self, code: CodeType, facts: CodeFacts, known: dict[str, str]) -> None:
        self._code, self._facts, self._known = code, facts, known
        self._key = function_key(code)
        self._stack: list[AbstractValue] = []
        self._keywords: tuple[str, ...] = ()
        bound = code.co_varnames[:1] in (("self",), ("cls",))
        self._locals = {
            name: AbstractValue("parameter", (self._key, index - bound, name))
            for index, name in enumerate(code.co_varnames)
        }
        starred = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]
        flags = {"*": inspect.CO_VARARGS, "**": inspect.CO_VARKEYWORDS}
        stars = (star for star, flag in flags.items() if code.co_flags & flag)
        for name, star in zip(starred, stars, strict=False):
            self._locals[name] = AbstractValue("variable", (self._key, "all" + star))
        cells = [name for name in code.co_cellvars if name in self._locals]
        facts.bindings += [(cell_key(code, name), self._locals[name]) for name in cells]

    def run(self) -> None:
        branches: dict[int, list[tuple[list[AbstractValue], dict[str, AbstractValue]]]] = {}
        chain: list[str] = []
        falls_through = True
        for instruction in dis.get_instructions(self._code):
            name = instruction.opname
            for stack, variables in branches.pop(instruction.offset, ()):
                if falls_through:
                    pairs = zip(stack[::-1], self._stack[::-1], strict=False)
                    stack = [_union(*pair) for pair in pairs][::-1]
                    variables = self._locals | {
                        key: _union(term, self._locals.get(key, term))
                        for key, term in variables.items()
                    }
                self._stack, self._locals, falls_through = stack, variables, True
            if name in _VARIABLE_LOADS:
                self._facts.chains.append(chain := [instruction.argval])
            elif name in _ATTRIBUTE_USES:
                chain.append(instruction.argval)
            elif name not in ("EXTENDED_ARG", "COPY"):
                chain = []
            if instruction.opcode in _JUMPS:
                effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
                stack = self._stack[: len(self._stack) + effect] + [UNKNOWN] * effect
                branches.setdefault(instruction.argval, []).append((stack, dict(self._locals)))
            self._step(instruction)
            falls_through = not name.startswith(_NO_FALL_THROUGH)

    def _pop(self, count: int) -> list[AbstractValue]:
        """An exception handler starts with a stack that is not known."""
        return [self._stack.pop() if self._stack else UNKNOWN for _ in range(count)][::-1]

    def _step(self, instruction: dis.Instruction) -> None:
        name, value, count = instruction.opname, instruction.argval, instruction.arg or 0
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        stack, bind = self._stack, self._facts.bindings.append
        if name.startswith(("LOAD_FAST", "STORE_FAST")):  # Since 3.13, one may stand for two.
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, local in zip(verbs, value if len(verbs) > 1 else [value], strict=True):
                if verb == "LOAD":
                    stack.append(self._locals.get(local, UNKNOWN))
                else:
                    (self._locals[local],) = self._pop(1)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(AbstractValue("constant", value))
        elif name in _VARIABLE_LOADS:
            key = cell_key(self._code, value) if "DEREF" in name else value
            known = self._known.get(value)
            stack += [_NULL] * (effect - 1)
            stack.append(
                AbstractValue("variable", key)
                if known is None
                else AbstractValue("constant", known)
            )
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self._attribute(self._pop(1)[0], value), *[_NULL] * effect]
        elif name in ("STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"):
            bind((cell_key(self._code, value) if "DEREF" in name else value, self._pop(1)[0]))
        elif name == "STORE_ATTR":
            stored, owner = self._pop(2)
            self._facts.bindings += [(key, stored) for key in self._attribute(owner, value).value]
        elif name.startswith("RETURN_") and name != "RETURN_GENERATOR":
            result = AbstractValue("constant", value) if name == "RETURN_CONST" else self._pop(1)[0]
            bind((("return", self._key), result))
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[count]
        elif name in ("CALL", "CALL_KW"):
            keywords = self._pop(1)[0].value if name == "CALL_KW" else self._keywords
            self._call(self._pop(count + 2), keywords if isinstance(keywords, tuple) else ())
        elif name == "CALL_FUNCTION_EX":
            operands = [term for term in self._pop(1 - effect) if term is not _NULL]
            callee, positional, keywords = [*operands, UNKNOWN, UNKNOWN, UNKNOWN][:3]
            if positional.kind == "constant" and type(positional.value) is tuple:
                items = (AbstractValue("constant", item) for item in positional.value)
                self._call([callee, *items, keywords], ("**",))
            else:
                self._call([callee, positional, positional, keywords], ("*", "**"))
        elif name == "IMPORT_NAME":
            level, members = (term.value for term in self._pop(2))
            module = absolute_name("." * (level or 0) + value, self._known["__package__"])
            self._facts.imports += [module, *(f"{module}.{member}" for member in members or ())]
            stack.append(AbstractValue("variable", value))
        elif name == "IMPORT_FROM":
            stack.append(AbstractValue("variable", value))
        elif name.startswith(("BINARY_", "BUILD_", "LIST_", "SET_", "DICT_", "MAKE_FUNCTION")):
            self._combine(instruction, effect)
        elif name == "UNPACK_SEQUENCE":
            (whole,) = self._pop(1)
            is_known = whole.kind == "constant" and type(whole.value) is tuple
            exact = (
                [AbstractValue("constant", item) for item in whole.value[::-1]] if is_known else []
            )
            stack += exact if len(exact) == count else [whole] * count
        elif name in ("COPY", "SWAP"):
            terms = self._pop(count)
            terms[0], terms[-1] = (terms[-1], terms[0]) if name == "SWAP" else (terms[0], terms[-1])
            stack += terms + terms[:effect]
        elif name != "PRECALL":  # Iterating, unpacking and formatting pass their operand on.
            self._pop(-effect)
            pushed = UNKNOWN if name.startswith("LOAD_") or not stack else stack[-1]
            stack += [_NULL if name == "PUSH_NULL" else pushed] * effect

    def _attribute(self, owner: AbstractValue, name: str) -> AbstractValue:
        """Its value is the keys to look it up by. That of `self` is first sought in its class."""
        is_self = owner.kind == "parameter" and owner.value[1] < 0
        keys = ((_class_name(self._code), name), name) if is_self else (name,)
        return AbstractValue("attribute", keys, (owner,))

    def _call(self, operands: list[AbstractValue], keywords: tuple[str, ...]) -> None:
        parts = tuple(term for term in operands if term is not _NULL) or (UNKNOWN,)
        call, self._keywords = AbstractValue("call", keywords, parts), ()
        self._facts.calls.append((self._key, call))
        self._stack.append(call)

    def _combine(self, instruction: dis.Instruction, effect: int) -> None:
        name, operator = instruction.opname, instruction.argrepr.rstrip("=")
        if name in _ACCUMULATORS:
            collection, *between, item = self._pop((instruction.arg or 1) + 1)
            self._stack += [_union(collection, item), *between]
            return
        parts = tuple(self._pop(1 - effect))
        if name == "BINARY_SUBSCR" or operator == "[]":
            owner, index = parts
            result = AbstractValue("attribute", (index.value,), (owner,))
            result = result if index.kind == "constant" else owner
            if owner.kind == "attribute" and owner.value[-1] == "modules":
                self._call([AbstractValue("variable", "import_module"), index], ())
                return
        elif name == "BUILD_STRING":
            result = AbstractValue("+", None, parts)
        elif name == "BINARY_OP" and operator in ("+", "/", "%"):
            result = AbstractValue(operator, None, parts)
        elif name in ("BUILD_MAP", "BUILD_CONST_KEY_MAP"):
            keys, values = [key.value for key in parts[::2]], parts[1::2]
            if name == "BUILD_CONST_KEY_MAP":
                keys, values = list(parts[-1].value or ()), parts[:-1]
            pairs = zip(keys, values, strict=False)
            self._facts.bindings += [pair for pair in pairs if isinstance(pair[0], str)]
            result = AbstractValue("union", None, values)
        else:
            result = parts[-1] if "FUNCTION" in name else AbstractValue("union", None, parts)
        self._stack.append(result)
