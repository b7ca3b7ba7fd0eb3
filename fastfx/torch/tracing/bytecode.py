"""What a function's code can do, read from its instructions without running it."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

_UNTRACEABLE = {
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "sets an attribute"),
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL"], "sets a global variable"),
    **dict.fromkeys(["CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"], "catches exceptions"),
    **dict.fromkeys(["MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"], "matches on types"),
    "IMPORT_NAME": "imports a module",
}
_CONSTRUCTORS = ("__init__", "__post_init__")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL")


@dataclass
class Summary:
    """The facts about one function and those nested in it.

    Attributes:
        names: The attributes that it may read.
        globals: Each global that it reads, followed by the attributes that it reads from it.
        obstacle: Something it does that a graph would not repeat.
        tests_none: It asks whether a value is None, which a traced value cannot answer.
        sets_items: It assigns to or deletes a subscript.
    """

    names: set[str] = field(default_factory=set)
    globals: set[tuple[str, ...]] = field(default_factory=set)
    obstacle: str | None = None
    tests_none: bool = False
    sets_items: bool = False


@lru_cache(maxsize=4096)
def summarize_code(outermost: CodeType) -> Summary:
    summary = Summary()
    for code in _nested(outermost):
        instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        summary.names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        for at, instruction in enumerate(instructions):
            _read(summary, instructions, at)
            if instruction.opname == "STORE_DEREF" and instruction.argval in outermost.co_freevars:
                summary.obstacle = "sets a variable of an enclosing function"
            if instruction.opname == "STORE_ATTR" and code.co_name in _CONSTRUCTORS:
                continue
            summary.obstacle = _UNTRACEABLE.get(instruction.opname, summary.obstacle)
        operations = {instruction.opname for instruction in instructions}
        if "POP_EXCEPT" in operations and "WITH_EXCEPT_START" not in operations:
            summary.obstacle = "catches exceptions"
    return summary


@lru_cache(maxsize=4096)
def assertion_at(code: CodeType, offset: int) -> tuple[Any, str | None] | None:
    """Describe the `assert` that fails at once if the value tested at `offset` is false.

    Return its message, and the comparison if that instruction makes one, as it may from Python
    3.13. Return None if this is any other test, or if the message is computed.
    """
    instructions = [i for i in dis.get_instructions(code) if i.opname not in _PADDING]

    def starting_at(start: int) -> list[dis.Instruction]:
        return [instruction for instruction in instructions if instruction.offset >= start]

    jump, *rest = starting_at(offset)
    comparison = jump.argval if jump.opname == "COMPARE_OP" else None
    if jump.opname in ("COMPARE_OP", "TO_BOOL"):
        jump, *rest = rest
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("TRUE", "FALSE")):
        return None
    failure = rest if jump.opname.endswith("TRUE") else starting_at(jump.argval)
    names = [instruction.opname.removesuffix("_FUNCTION") for instruction in failure[:4]]
    if names[:2] == ["LOAD_ASSERTION_ERROR", "RAISE_VARARGS"]:
        return "", comparison
    if names == ["LOAD_ASSERTION_ERROR", "LOAD_CONST", "CALL", "RAISE_VARARGS"]:
        return failure[1].argval, comparison
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _read(summary: Summary, instructions: list[dis.Instruction], at: int) -> None:
    operation = instructions[at].opname
    if operation == "LOAD_GLOBAL":
        end = at + 1
        while instructions[end].opname in _ATTRIBUTE_LOADS:
            end += 1
        summary.globals.add(tuple(instruction.argval for instruction in instructions[at:end]))
    elif operation == "IS_OP" and instructions[at - 1].opname != "LOAD_CONST":
        summary.obstacle = "compares objects by identity"
    elif operation == "IS_OP":
        summary.tests_none |= not _reads_own_attribute(instructions[at - 3 : at - 1])
    elif operation.startswith("POP_JUMP") and operation.endswith("NONE"):
        summary.tests_none |= not _reads_own_attribute(instructions[at - 2 : at])
    elif operation in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
        summary.sets_items = True


def _reads_own_attribute(pair: list[dis.Instruction]) -> bool:
    return len(pair) == 2 and pair[0].argval == "self" and pair[1].opname == "LOAD_ATTR"
