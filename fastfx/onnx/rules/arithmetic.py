"""Shorten arithmetic with constants. None of these rules keeps every bit."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastfx.onnx.rules import precision
from fastfx.onnx.rules.reading import (
    Call,
    Op,
    any_of,
    broadcasts_into,
    fill_value,
    is_float,
    is_half,
    is_scalar,
    op_type_of,
    producer,
    root_call,
    rule,
    small_array,
    static_size,
)
from fastfx.onnx.rules.storage import refuse_growth
from fastfx.rewrite import ANY, NoMatch, Value, constant, either

# A sum or a last term below this share of the first term is there for the sake of its rounding.
_NEGLIGIBLE, _NEGLIGIBLE_IN_HALF = 2.0**-10, 2.0**-3


def _constant_chain(op: Op, x: Any, a: Any, b: Any) -> Any:
    a, b = constant(a), constant(b)
    groups = ("Add", "Sub"), ("Mul", "Div")
    return either(*(any_of(op, g, any_of(op, g, x, a, _outputs=["inner"]), b) for g in groups))


@rule(_constant_chain, exact=False)
def constant_chain(op: Op, x: Value, a: Value, b: Value, inner: Value) -> Any:
    """`x + a - b` becomes `x - (b - a)`, and likewise for products."""
    if x.is_constant or a.dtype is None:
        return None
    if not broadcasts_into(a.shape, b.shape) and not broadcasts_into(b.shape, a.shape):
        return None
    if small_array(a) is None or small_array(b) is None:
        return None
    first, second = op_type_of(inner.node), op_type_of(op.root.node)
    is_sum = second in ("Add", "Sub")
    if not is_float(a) and "Div" in (first, second):
        return None
    combine = ("Add", "Sub") if is_sum else ("Mul", "Div")
    both = getattr(op, combine[first != second])(b, a)
    if is_float(a):
        precision.refuse_before_step(op)
        parts = [np.abs(precision.read(value)) for value in (a, b)]
        merged = np.abs(precision.read(both))
        precision.refuse_overflow(merged, a.dtype)
        least = (_NEGLIGIBLE_IN_HALF if is_half(a) else _NEGLIGIBLE) * parts[0].max(initial=0)
        if not is_sum:
            precision.refuse_underflow(merged, np.minimum(*parts), a.dtype)
        elif merged.max(initial=0) < least:
            raise NoMatch("the constants cancel, as when they are there to round")
        elif parts[1].max(initial=0) < least:
            raise NoMatch("the first constant would absorb the second, which may be an epsilon")
    refuse_growth(op, inner, static_size(both.shape) or 0, a, b)
    return getattr(op, second)(x, both)


@rule(lambda op, x, y: op.Mul(x, either(op.Reciprocal(y), op.Div(1, y))), exact=False)
def times_reciprocal(op: Op, x: Value, y: Value) -> Any:
    if y.is_constant or not is_float(y) or not y.rank:
        return None
    precision.refuse_before_step(op)
    return op.Div(x, y)


def _split_scale(op: Op, a: Any, b: Any, left: Any, right: Any) -> Any:
    return op.MatMul(op.Mul(a, constant(left)), op.Mul(b, constant(right)))


@rule(_split_scale, exact=False)
def split_scale(op: Op, a: Value, b: Value, left: Value, right: Value) -> Any:
    """Scale one operand of a product and not both, as exported attention does."""
    if not (is_scalar(left, a.rank) and is_scalar(right, b.rank) and is_float(left)):
        return None
    if is_half(left) or not (is_moderate(left) and is_moderate(right)):
        raise NoMatch("one scale in place of two could overflow or underflow")
    precision.refuse_before_step(op)
    return op.MatMul(op.Mul(a, op.Mul(left, as_scalar(op, right))), b)


def as_scalar(op: Op, number: Value) -> Any:
    """Emit a tensor of one element with rank 0."""
    return op.Reshape(number, []) if number.rank else number


def is_moderate(scale: Value) -> bool:
    """Tell whether a scale moves float32 values by only a small part of their range."""
    size = np.abs(precision.read(scale))
    return bool(((size > 2.0**-20) & (size < 2.0**20)).all())


def _clamp_chain(op: Op, x: Any) -> Any:
    def clamp(value: Any, **label: Any) -> Any:
        by_operand = any_of(op, ("Max", "Min"), value, ANY, **label)
        return either(op.Relu(value, **label), op.Clip(value, **label, **ANY), by_operand)

    return clamp(clamp(x, _outputs=["inner"]))


@rule(_clamp_chain, exact=False)
def clamp_chain(op: Op, x: Value, inner: Value) -> Any:
    """Two of Clip, Relu, Max and Min become one Clip, which may give a zero the other sign."""
    if x.dtype not in ("float16", "float32"):
        return None
    first, second = _bounds(op, producer(op, inner), x), _bounds(op, root_call(op), inner)
    if first is None or second is None:
        return None
    low, high = (min(max(bound, second[0]), second[1]) for bound in first)
    return op.Clip(x, min=low, max=high)


def _bounds(op: Op, call: Call | None, x: Value) -> list[float] | None:
    """Return the least and the most that a call leaves of its input `x`."""
    if call is None:
        return None
    if call.op_type == "Relu":
        return [0.0, np.inf]
    if call.op_type == "Clip":
        largest = float(np.finfo(x.dtype or np.float32).max)
        low, high = call.get("min"), call.get("max")
        given = [-largest if low is None else low, largest if high is None else high]
    else:
        other = call.inputs[call.inputs[0] == x]
        given = [other, np.inf] if call.op_type == "Max" else [-np.inf, other]
    numbers = [
        bound
        if not isinstance(bound, Value)
        else fill_value(op, bound)
        if is_scalar(bound, x.rank)
        else None
        for bound in given
    ]
    known = [float(number) for number in numbers if number is not None]
    return known if len(known) == 2 and known[0] <= known[1] else None


RULES = (constant_chain, times_reciprocal, split_scale, clamp_chain)
