"""Find the values in which one rounding error can change a result by a whole step.

`conv(mask, ones) / 9 == 1` finds full windows, and merging the 9 into the weight would lose some.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from fastfx.analysis.python_effects import words
from fastfx.rewrite import NoMatch
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.rules.control_flow import bodies_of
from fastfx.torch.rules.language import TorchLanguage
from fastfx.torch.rules.operators import name_of

_INEQUALITIES = words("ge gt le lt greater greater_equal less less_equal")
_STEPS = _INEQUALITIES | words("""bucketize ceil eq equal fix floor floor_divide fmod frac
    hardshrink heaviside histc isin ne nonzero not_equal remainder round searchsorted sgn sign
    signbit threshold trunc""")
_CONVERSIONS = words("_to_copy copy to type type_as")
# Their own rounding differs between kernels, so a model cannot rely on their inputs' last bits.
_LAYERS = words("addmm baddbmm bmm einsum gru linear lstm matmul mm mv")
_IN_NAMES_OF_LAYERS = ("conv", "_norm", "softmax", "attention")
# Their result is zero where their first argument is, or for `mul` either.
_KEEPS_ZERO = words("div expm1 mul neg tanh")
_LONGEST_ACTIVATION = 4

_by_sweep: WeakKeyDictionary[Any, dict[Any, bool]] = WeakKeyDictionary()


def refuse_before_step(op: Any) -> None:
    """Decline a match whose result is rounded or compared, with no layer in between."""
    if reaches_step(op.root.node, op.language, _by_sweep.setdefault(op, {})):
        raise NoMatch("the result is rounded or compared, so one bit could move it a step")


def reaches_step(value: Any, language: TorchLanguage, known: dict[Any, bool]) -> bool:
    """Tell whether a value reaches a step function with no layer in between.

    `known` remembers it of each node that is visited, so that all questions take linear time.
    """
    pending = [(value, iter(value.users))]
    while pending and value not in known:
        node, users = pending[-1]
        user = next(users, None)
        if user is None:
            known[pending.pop()[0]] = False
        elif _is_step(user, node, language) or (known.get(user) and _passes_on(user, language)):
            known.update((each, True) for each, _ in pending)
        elif user not in known and _passes_on(user, language):
            pending.append((user, iter(user.users)))
    return known[value]


def rounds_operands(call: Any, language: TorchLanguage) -> bool:
    """Tell whether an operand reaches a step function in a graph that a call runs."""
    return any(map(_rounds_inputs, bodies_of(call, language).values()))


def _rounds_inputs(body: fx.GraphModule) -> bool:
    language = TorchLanguage(TorchDialect(body), body.graph)
    known: dict[Any, bool] = {}
    inputs = body.graph.find_nodes(op="placeholder")
    return any(_may_be_float(x, language) and reaches_step(x, language, known) for x in inputs)


def _is_step(call: Any, operand: Any, language: TorchLanguage) -> bool:
    if call.op == "output":
        return getattr(language, "rounds_results", False)
    name = name_of(call).removesuffix("_")
    if name in _STEPS:
        return not (name in _INEQUALITIES and _is_activation(call, operand))
    if name in _CONVERSIONS:
        example = language.type_of(call)
        dtype = language.arguments(call).get("dtype") if example is None else example.dtype
        if dtype is None:
            return "device" not in language.arguments(call)
        return not (isinstance(dtype, torch.dtype) and _is_float(dtype) and dtype.itemsize > 1)
    if "quantize" in str(call.target) or call.kwargs.get("rounding_mode"):
        return True
    return not name and rounds_operands(call, language)


def _is_activation(comparison: Any, x: Any) -> bool:
    """Tell `where(x > 0, x, slope * x)` and the like, which are continuous."""
    return comparison.args == (x, 0) and all(
        name_of(user) == "where"
        and len(user.args) == 3
        and all(_is_zero_with(x, choice, _LONGEST_ACTIVATION) for choice in user.args[1:])
        for user in comparison.users
    )


def _is_zero_with(x: Any, node: Any, depth: int) -> bool:
    if node is x or type(node) is not type(x) or not depth:
        return node is x
    name = name_of(node)
    operands = node.args[: 2 if name == "mul" else 1] if name in _KEEPS_ZERO else ()
    return any(_is_zero_with(x, operand, depth - 1) for operand in operands)


def _passes_on(call: Any, language: TorchLanguage) -> bool:
    """Tell whether a call's result may show the last bits of its operands."""
    name = name_of(call)
    if name in _LAYERS or any(part in name for part in _IN_NAMES_OF_LAYERS):
        return "linalg" in name  # A vector's norm is a sum.
    if name.endswith("_like") or name.startswith("new_"):
        return False
    return name == "item" or _may_be_float(call, language)


def _may_be_float(node: Any, language: TorchLanguage) -> bool:
    example = language.examples.of(node)
    if example is None:
        return bool(language.examples.is_tensor(node))
    if isinstance(example, Tensor):
        return _is_float(example.dtype)
    return isinstance(example, tuple | list | float | torch.SymFloat)


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
