"""An interpreter for a closed list of Python's instructions, from 3.10 to 3.14."""

from __future__ import annotations

import dis
import functools
import operator
import re
import sys
from types import CodeType
from typing import Any

_NULL = object()
_NO_EFFECT = (
    "NOP",
    "RESUME",
    "PRECALL",
    "EXTENDED_ARG",
    "MAKE_CELL",
    "COPY_FREE_VARS",
    "NOT_TAKEN",
)
# Spellings of one instruction that differ between releases, or only in speed.
_VARIANTS = re.compile("_BORROW|_CHECK$|(?<=JUMP)_(FORWARD|BACKWARD|ABSOLUTE)(_NO_INTERRUPT)?")
_ARITHMETIC = """add + ADD, sub - SUBTRACT, mul * MULTIPLY, truediv / TRUE_DIVIDE, mod % MODULO,
    floordiv // FLOOR_DIVIDE, pow ** POWER, matmul @ MATRIX_MULTIPLY, and & AND, or | OR, xor ^ XOR,
    lshift << LSHIFT, rshift >> RSHIFT, getitem [] SUBSCR"""
_OPERATORS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
for _name, _symbol, _word in map(str.split, _ARITHMETIC.split(",")):
    _OPERATORS |= dict.fromkeys([_symbol, f"BINARY_{_word}"], _name)
    _OPERATORS |= dict.fromkeys([f"{_symbol}=", f"INPLACE_{_word}"], f"i{_name}")


class Untraceable(Exception):
    """The code leaves the closed list. The arguments say how, then where from the inside out."""

    def __str__(self) -> str:
        return ", at ".join(self.args[:2])


@functools.lru_cache(maxsize=1024)
def _decode(code: CodeType) -> tuple[list[tuple[str, Any]], dict[int, int]]:
    """Return the instructions under their plain names, and the index of each offset."""
    steps = [(_VARIANTS.sub("", step.opname), step) for step in dis.get_instructions(code)]
    if any(name in ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH") for name, _ in steps):
        raise Untraceable(f"{code.co_name} has a try or with statement")
    return steps, {step.offset: index for index, (_, step) in enumerate(steps)}


def _is_comprehension(value: Any) -> bool:
    return type(value) is CodeType and value.co_name == "<listcomp>"


class Frame:
    """One run of a function, or of a list comprehension in it. Only `tracer` looks into values."""

    def __init__(self, tracer: Any, function: Any, code: CodeType, names: dict[str, Any]) -> None:
        self._tracer, self._function, self._code, self._names = tracer, function, code, names
        self._stack: list[Any] = []
        self._keywords: tuple[str, ...] = ()

    def run(self) -> Any:
        (steps, index_of), index = _decode(self._code), 0
        while steps[index][0] not in ("RETURN_VALUE", "RETURN_CONST"):
            name, step = steps[index]
            is_jump = "JUMP" in name or name == "FOR_ITER"
            try:
                is_taken = self._branch(name) if is_jump else self._execute(name, step)
            except Untraceable as error:
                line = next(line for _, end, line in self._code.co_lines() if step.offset < end)
                error.args += (f"{self._code.co_filename}:{line}",)
                raise
            index = index_of[step.argval] if is_taken else index + 1
        return self._stack.pop() if steps[index][0] == "RETURN_VALUE" else steps[index][1].argval

    def _branch(self, name: str) -> bool:
        stack, tracer = self._stack, self._tracer
        if name == "FOR_ITER":
            stack.append(item := next(stack[-1], _NULL))
            if item is _NULL and sys.version_info < (3, 12):  # Later releases drop them in END_FOR.
                del stack[-2:]
            return item is _NULL
        if name.endswith("NONE"):
            return tracer.is_same(stack.pop(), None) != ("NOT" in name)
        is_taken = name == "JUMP" or tracer.truth(stack[-1]) == ("TRUE" in name)
        if name.startswith("POP") or not is_taken:
            stack.pop()
        return is_taken

    def _execute(self, name: str, step: Any) -> Any:
        stack, tracer, state, arg = self._stack, self._tracer, self._tracer.state, step.arg
        push, pop, take = stack.append, stack.pop, self._take
        growth = dis.stack_effect(step.opcode, arg)
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                push(step.argval)
            case "LOAD_FAST" | "LOAD_DEREF":
                push(self._names[step.argval])
            case "LOAD_CLOSURE" | "LOAD_FAST_AND_CLEAR" | "PUSH_NULL":
                push(self._names.get(step.argval, _NULL))
            case "STORE_FAST" | "STORE_DEREF" if step.argval not in self._code.co_freevars:
                self._names[step.argval] = pop()
            case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
                for part, local in zip(re.findall("[A-Z]+_FAST", name), step.argval, strict=True):
                    self._execute(part, step._replace(argval=local))
            case "LOAD_GLOBAL":
                stack += [_NULL] * (growth - 1) + [state.global_value(self._function, step.argval)]
            case "LOAD_ATTR" | "LOAD_METHOD":
                stack += [_NULL] * growth + [tracer.attribute(pop(), step.argval)]
            case "LOAD_SUPER_ATTR":
                owner = tracer.call(pop(-3), take(2))
                stack += [_NULL] * (growth + 2) + [tracer.attribute(owner, step.argval)]
            case "POP_TOP" | "POP_ITER" | "END_FOR":
                take(-growth)
            case "COPY" | "DUP_TOP" | "DUP_TOP_TWO":
                stack += [stack[-arg]] if arg else stack[-growth:]
            case "SWAP":
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            case "ROT_TWO" | "ROT_THREE":
                stack.insert(-1 if name == "ROT_TWO" else -2, pop())
            case "TO_BOOL" | "UNARY_NOT":
                push(tracer.truth(pop()) == (name == "TO_BOOL"))
            case "IS_OP":
                push(tracer.is_same(pop(), pop()) != bool(arg))
            case "CONTAINS_OP":
                push(tracer.truth(tracer.call(operator.contains, [pop(), pop()])) != bool(arg))
            case "UNARY_NEGATIVE" | "UNARY_INVERT":
                push(tracer.call(operator.neg if "NEGATIVE" in name else operator.invert, [pop()]))
            case "BINARY_SLICE" | "STORE_SLICE":
                push(slice(*take(2)))
                self._execute(name.replace("SLICE", "SUBSCR"), step)
            case "STORE_SUBSCR":
                tracer.call(operator.setitem, [*take(2), pop()])
            case _ if name in _OPERATORS or name in ("BINARY_OP", "COMPARE_OP"):
                symbol = {"BINARY_OP": step.argrepr, "COMPARE_OP": step.argval}.get(name, name)
                push(tracer.call(getattr(operator, f"__{_OPERATORS[symbol]}__"), take(2)))
            case "BUILD_TUPLE" | "BUILD_LIST":
                push(tuple(take(arg)) if name == "BUILD_TUPLE" else state.own(take(arg)))
            case "BUILD_SLICE":
                push(slice(*take(arg)))
            case "BUILD_MAP" | "BUILD_CONST_KEY_MAP":
                keys = stack[len(stack) - 2 * arg :: 2] if name == "BUILD_MAP" else pop()
                values = take(2 * arg)[1::2] if name == "BUILD_MAP" else take(arg)
                push(state.own(dict(zip(state.plain(tuple(keys)), values, strict=True))))
            case "LIST_APPEND" | "LIST_EXTEND":
                stack[-arg - 1].extend([pop()] if name == "LIST_APPEND" else state.contents(pop()))
            case _ if name == "LIST_TO_TUPLE" or step.argrepr == "INTRINSIC_LIST_TO_TUPLE":
                push(tuple(pop()))
            case "DICT_MERGE":
                stack[-arg] = dict(**stack[-arg - 1], **state.contents(pop()))
            case "UNPACK_SEQUENCE":
                stack += reversed(tracer.unpack(pop(), arg))
            case "GET_ITER":
                push(iter(state.contents(pop())))
            case "MAKE_FUNCTION" if any(map(_is_comprehension, stack[growth - 1 :])):
                push(next(filter(_is_comprehension, take(1 - growth))))
            case "KW_NAMES":
                self._keywords = self._code.co_consts[arg]
            case "CALL" | "CALL_KW" | "CALL_METHOD" | "CALL_FUNCTION" | "CALL_FUNCTION_KW":
                keywords, self._keywords = pop() if "KW" in name else self._keywords, ()
                values = take(len(keywords))
                operands = take(arg - len(values) + 2 - ("FUNCTION" in name))
                push(self._call(operands, dict(zip(keywords, values, strict=True))))
            case "CALL_FUNCTION_EX":
                callee, args, *more = (item for item in take(1 - growth) if item is not _NULL)
                push(self._call([callee, *state.contents(args)], more[0] if more else {}))
            case _ if name not in _NO_EFFECT:
                raise Untraceable(f"it has Python's {name} instruction")

    def _call(self, operands: list[Any], kwargs: dict[str, Any]) -> Any:
        callee, *args = (item for item in operands if item is not _NULL)
        if _is_comprehension(callee):
            return Frame(self._tracer, self._function, callee, self._names | {".0": args[0]}).run()
        if callee is super and not args:
            args = [self._names["__class__"], self._names[self._code.co_varnames[0]]]
        return self._tracer.call(callee, args, kwargs)

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]
