"""Remove the nodes that return one of their inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastfx.onnx.kernels import dtypes
from fastfx.onnx.rules.kinds import REDUCTIONS, VIEWS
from fastfx.onnx.rules.reading import (
    Op,
    any_of,
    broadcasts_into,
    fill_value,
    integers,
    is_float,
    root_call,
    rule,
    small_array,
    static_size,
)
from fastfx.rewrite import ANY, Value, constant, either

_NEUTRAL = {"Add": 0, "And": 1, "Div": 1, "Mul": 1, "Or": 0, "Pow": 1, "Sub": 0, "Xor": 0}


@rule(lambda op, x: op.Identity(x), exact=True)
def identity(x: Value) -> Value:
    return x


def _dropout(op: Op, x: Any) -> Any:
    call = op.Dropout(x, *ANY, **ANY)
    return either(call[0], call)


@rule(_dropout, exact=True)
def dropout(op: Op, x: Value) -> Value | None:
    """The engine leaves a Dropout that may be training, or whose mask is used."""
    return x if getattr(op.root.node.target, "single", True) else None


@rule(lambda op, x, to: op.Cast(x, to=to, **ANY), exact=True)
def same_type(x: Value, to: int) -> Value | None:
    return x if x.dtype is not None and x.type.facts.element_type == to else None


@rule(lambda op, x, middle, to: op.Cast(op.Cast(x, to=middle), to=to), exact=True, shared=True)
def cast_chain(op: Op, x: Value, middle: int, to: int) -> Any:
    """Skip a conversion that loses nothing."""
    source, between, result = x.dtype, dtypes.to_numpy(middle), dtypes.to_numpy(to)
    if any(dtype is None or dtype.kind in "Oc" for dtype in (source, between, result)):
        return None
    assert between is not None
    if source.kind == "b":
        is_lossless = True
    elif source.kind in "iu":
        is_lossless = between.kind in "iu" and np.can_cast(source, between)
    else:
        is_lossless = between.kind == "f" and between.itemsize > source.itemsize
    if not is_lossless:
        return None
    return x if source == result else op.Cast(x, to=to)


@rule(
    lambda op, x: any_of(op, {*VIEWS, "Expand", "Tile"}, x, *ANY, **ANY),
    exact=True,
)
def same_shape(op: Op, x: Value) -> Value | None:
    return x if x.shape is not None and x.shape == op.root.shape else None


@rule(lambda op, x, perm: op.Transpose(x, perm=perm), exact=True)
def same_order(x: Value, perm: list[int]) -> Value | None:
    return x if perm == list(range(len(perm))) else None


@rule(lambda op, x, pads: op.Pad(x, pads=pads, **ANY), exact=True)
def zero_pad(x: Value, pads: Any) -> Value | None:
    amounts = integers(pads)
    return x if amounts is not None and not any(amounts) else None


@rule(lambda op, x: op.Resize(x, *ANY, **ANY), exact=True)
def same_size(op: Op, x: Value) -> Value | None:
    call = root_call(op)
    if str(call.get("coordinate_transformation_mode")).startswith("tf_"):
        return None
    scales = call.get("scales")
    if scales is not None and static_size(scales.shape) != 0:
        factors = small_array(scales)
        return x if factors is not None and (factors == 1).all() else None
    is_stretched = call.get("keep_aspect_ratio_policy") in (None, "stretch")
    return x if is_stretched and x.shape is not None and x.shape == op.root.shape else None


def _single_operand(op: Op, x: Any) -> Any:
    return either(op.Concat(x, axis=ANY), any_of(op, ("Max", "Mean", "Min", "Sum"), x))


@rule(_single_operand, exact=True)
def single_operand(x: Value) -> Value:
    return x


@rule(lambda op, x: op.Split(x, **ANY), exact=True)
def single_part(op: Op, x: Value) -> Value | None:
    return x if op.root.node.target.single else None


def _unit_window(op: Op, x: Any) -> Any:
    return any_of(
        op,
        {"AveragePool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"},
        x,
        **ANY,
    )


@rule(_unit_window, exact=False)
def unit_window(op: Op, x: Value) -> Value | None:
    """Pooling or reducing over one element at a time. A sum would have turned -0.0 into 0.0."""
    call = root_call(op)
    if not op.root.node.target.single:
        return None
    if call.op_type in REDUCTIONS:
        return x if x.shape is not None and x.shape == op.root.shape else None
    steps = {*(call.get("kernel_shape") or [0]), *(call.get("strides") or ())}
    return x if steps == {1} and not any(call.get("pads") or ()) else None


def _with_neutral(op: Op, x: Value, c: Value) -> Any:
    """Return `x` in the shape that broadcasting it with `c` gives."""
    if broadcasts_into(c.shape, x.shape):
        return x
    return None if static_size(c.shape) is None else op.Expand(x, list(c.shape or ()))


@rule(lambda op, x, c: any_of(op, _NEUTRAL, x, constant(c)), exact=True)
def neutral_operand(op: Op, x: Value, c: Value) -> Any:
    number = fill_value(op, c)
    op_type = op.root.node.target.op_type
    if number is None or number != _NEUTRAL[op_type]:
        return None
    # Of the float zeros, only x + -0.0 and x - 0.0 keep an x of -0.0.
    if number == 0 and is_float(c) and np.signbit(float(number)) != (op_type == "Add"):
        return None
    return _with_neutral(op, x, c)


@rule(lambda op, x, c: any_of(op, ("Add", "Sub"), x, constant(c)), exact=False)
def add_zero(op: Op, x: Value, c: Value) -> Any:
    return _with_neutral(op, x, c) if fill_value(op, c) == 0 else None


@rule(
    lambda op, x, w, b: any_of(op, ("Conv", "ConvTranspose"), x, w, b, **ANY),
    exact=False,
)
def zero_bias(op: Op, x: Value, w: Value, b: Value) -> Any:
    return op[op.root.node.target](x, w) if fill_value(op, b) == 0 else None


@rule(
    lambda op, inputs: any_of(op, ("GRU", "LSTM", "RNN"), *inputs, **ANY),
    exact=True,
)
def zero_state(op: Op, inputs: list[Value | None]) -> Any:
    """A recurrent layer starts from zeros by itself, and then needs nobody to size them."""
    kept = list(inputs)
    for position, state in list(enumerate(inputs))[5:7]:
        number = None if state is None else fill_value(op, state)
        if number is not None and not any(number.tobytes()):
            kept[position] = None
    return None if kept == inputs else op[op.root.node.target](*kept)


@rule(lambda op, x: either(op.Neg(op.Neg(x)), op.Not(op.Not(x))), exact=True, shared=True)
def double_negation(x: Value) -> Value:
    return x


def _repeated(op: Op) -> Any:
    calls = (op.Abs, op.Ceil, op.Floor, op.Relu, op.Round)
    return either(*(call(call(ANY, _outputs=["once"])) for call in calls))


@rule(_repeated, exact=True, shared=True)
def repeated_function(once: Value) -> Value:
    return once


@rule(lambda op, condition, a, b: op.Where(condition, a, b), exact=True)
def known_choice(op: Op, condition: Value, a: Value, b: Value) -> Value | None:
    choice = True if a == b else fill_value(op, condition)
    if choice is None:
        return None
    chosen, other = (a, b) if choice else (b, a)
    fits = all(broadcasts_into(value.shape, chosen.shape) for value in (condition, other))
    return chosen if fits else None


@rule(lambda op, condition, a, b: op.Where(op.Not(condition), a, b), exact=True, shared=True)
def negated_choice(op: Op, condition: Value, a: Value, b: Value) -> Any:
    return op.Where(condition, b, a)


RULES = (
    identity,
    dropout,
    same_type,
    cast_chain,
    same_shape,
    same_order,
    zero_pad,
    same_size,
    single_operand,
    single_part,
    unit_window,
    neutral_operand,
    add_zero,
    zero_bias,
    zero_state,
    double_negation,
    repeated_function,
    known_choice,
    negated_choice,
)
