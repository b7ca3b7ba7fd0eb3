"""Running a frame's own code in place of its compiled code, when its graph has raised.

The graph is the first thing that compiled code runs, and changes to Python objects follow it. So
after a graph that writes and draws nothing has failed, the frame can start again.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo.bytecode_transformation import Instruction, create_instruction
from torch._dynamo.codegen import PyCodegen

_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_JUMP_IF_FALSE = next(
    name for name in ("POP_JUMP_FORWARD_IF_FALSE", "POP_JUMP_IF_FALSE") if name in dis.opmap
)


def asking_for_rerun(run: Callable[..., Any]) -> Callable[..., Any]:
    """Return `run`, made to return None in place of raising."""

    def run_asking(*inputs: Any) -> Any:
        try:
            return run(*inputs)
        except Exception:
            return None

    return run_asking


def rerun_instructions(frame: Any) -> list[Instruction]:
    """Return the bytecode that follows a graph's call: `if outputs is None: return rerun()`."""
    code, load = _with_positional_parameters(frame.f_code), PyCodegen(frame)
    arguments = [
        load.create_load_deref(name) if name in code.co_cellvars else load.create_load(name)
        for name in code.co_varnames[: code.co_argcount]
    ]
    # A code object's constants are hashed, which a partial is and its dict of globals is not.
    rerun = functools.partial(_rerun, code, frame.f_globals)
    success = create_instruction("NOP")
    return [
        bytecode.create_dup_top(),
        load.create_load_const(None),
        create_instruction("IS_OP", arg=0),
        create_instruction(_JUMP_IF_FALSE, target=success),
        create_instruction("POP_TOP"),
        *bytecode.add_push_null(load.create_load_const_unchecked(rerun)),
        *map(load.create_load_closure, code.co_freevars),
        create_instruction("BUILD_TUPLE", arg=len(code.co_freevars)),
        *arguments,
        *bytecode.create_call_function(1 + len(arguments), False),
        create_instruction("RETURN_VALUE"),
        success,
    ]


def _with_positional_parameters(code: CodeType) -> CodeType:
    """Return a copy that takes every parameter by position, `*args` and `**kwargs` as one each."""
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC).bit_count()
    return code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~_VARIADIC)


@torch.compiler.disable
def _rerun(code: CodeType, scope: dict[str, Any], cells: tuple[CellType, ...], *args: Any) -> Any:
    return FunctionType(code, scope, closure=cells)(*args)
