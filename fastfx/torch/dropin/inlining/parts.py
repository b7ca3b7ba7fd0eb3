"""Dynamo inlines a function from its bytecode, so it must find PyTorch's behind a redirection.

A part that redirects a function which Dynamo may trace needs this one. Dynamo is also told to skip
the drop-in's own Python frames, as it skips those of the PyTorch code that they replace.
"""

from pathlib import Path
from types import CodeType
from typing import Any

from fastfx.torch.upstream.originals import original
from fastfx.torch.upstream.part import Part, Patch
from fastfx.torch.upstream.redirection import stock_code

_FUNCTIONS = "torch._dynamo.variables.functions"
_GET_CODE = original(f"{_FUNCTIONS}:UserFunctionVariable.get_code")
_INIT_CELLS = original(f"{_FUNCTIONS}:init_cellvars")
_OWN_CODE = [
    str(Path(__file__).parents[3] / place)
    for place in (
        *("torch/dropin", "torch/upstream", "torch/fx/conventions.py", "torch/fx/commentary.py"),
        *("torch/fx/known.py", "ir/code", "ir/conventions.py"),
    )
]


def _get_code(self: Any) -> CodeType:
    return stock_code(_GET_CODE.function(self))


def _init_cells(parent: Any, result: Any, code: CodeType) -> None:
    _INIT_CELLS.function(parent, result, stock_code(code))


def _apply(patch: Patch) -> None:
    from torch._dynamo import trace_rules
    from torch._dynamo.variables import functions

    def skip(places: list[str]) -> None:
        others = [place for place in trace_rules.SKIP_DIRS if place not in _OWN_CODE]
        trace_rules.SKIP_DIRS[:] = others + places
        trace_rules._recompile_re()

    patch.on_undo(lambda: skip([]))
    skip(_OWN_CODE)
    patch.method(functions.UserFunctionVariable, "get_code", _get_code)
    patch.function(functions.init_cellvars, _init_cells)


PARTS = [
    Part(
        "dynamo inlining",
        {
            _FUNCTIONS: ["UserFunctionVariable.get_code", "init_cellvars"],
            "torch._dynamo.trace_rules": ["_recompile_re"],
        },
        _apply,
    )
]
