"""Leave broadcasting to the operators that do it by themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastfx.onnx.rules.kinds import EXACT_BROADCASTS, EXACT_ELEMENTWISE
from fastfx.onnx.rules.reading import (
    Op,
    Shape,
    any_of,
    fill_value,
    has_one_use,
    root_call,
    rule,
    static_size,
)
from fastfx.rewrite import ANY, Value, either


def _cover(shapes: Sequence[Sequence[Any] | None], result: Shape | None) -> bool:
    """Tell whether shapes that are known to broadcast into `result` also give all of it."""
    known = [tuple(shape)[::-1] for shape in shapes if shape is not None]
    if result is None or max(map(len, known), default=-1) != len(result):
        return False
    return all(
        size == 1 or any(shape[axis : axis + 1] == (size,) for shape in known)
        for axis, size in enumerate(result[::-1])
    )


def _expanded_operand(op: Op, x: Any, target: Any) -> Any:
    wide = either(
        op.Expand(x, target, _outputs=["wide"]),
        op.ConstantOfShape(target, _outputs=["wide"], **ANY),
    )
    return either(
        any_of(op, EXACT_ELEMENTWISE, wide, *ANY, **ANY),
        any_of(op, EXACT_BROADCASTS, ANY, wide, *ANY, **ANY),
        op.Where(ANY, ANY, wide),
    )


@rule(_expanded_operand, exact=True, shared=True)
def expanded_operand(op: Op, wide: Value, target: Value, x: Value | None) -> Any:
    """Drop the Expand if the other operands give the same shape, or else move it past the call."""
    call = root_call(op)
    if call.op_type in ("Max", "Min") and op.root.node.target.opset < 8:
        return None
    shapes = [() if x is None else x.shape, *(v.shape for v in call.inputs if v != wide)]
    is_covered = _cover(shapes, op.root.shape)
    if not is_covered and not (has_one_use(wide) and _can_expand(op.root)):
        return None
    narrow = fill_value(op, wide) if x is None else x
    if narrow is None:
        return None
    result = call.repeat(op, *(narrow if value == wide else value for value in call.inputs))
    return result if is_covered else op.Expand(result, target)


def _can_expand(value: Value) -> bool:
    """Runtimes lack Expand for some of the types that a Cast can give."""
    return value.dtype is not None and value.dtype.kind in "biuf"


@rule(lambda op, x, target: op.Expand(op.Expand(x, ANY), target), exact=True, shared=True)
def expand_chain(op: Op, x: Value, target: Value) -> Any:
    shape = op.root.shape
    if static_size(shape) is not None:
        return op.Expand(x, list(shape))
    return op.Expand(x, target) if _cover([x.shape, target.type.facts.sizes()], shape) else None


@rule(lambda op, x, target: op.Expand(x, target), exact=True)
def constant_expansion(op: Op, x: Value, target: Value) -> Any:
    """In an Expand's target, 1 keeps the input's size, whatever that is."""
    shape = op.root.shape
    if target.is_constant or shape is None or x.shape is None:
        return None
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    sizes = [1 if size == kept else size for size, kept in zip(shape, own, strict=True)]
    return None if static_size(sizes) is None else op.Expand(x, np.array(sizes, np.int64))


RULES = (expand_chain, constant_expansion, expanded_operand)
