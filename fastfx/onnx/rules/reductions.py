"""Rules for the operators that reduce along axes."""

from __future__ import annotations

from typing import Any

from fastfx.onnx.rules import precision
from fastfx.onnx.rules.kinds import REDUCTIONS, VIEWS
from fastfx.onnx.rules.reading import Op, any_of, axes_of, is_float, is_half, op_type_of, rule
from fastfx.rewrite import ANY, Value, either


def _reduce_and_view(op: Op, x: Any, axes: Any, keepdims: Any, others: Any) -> Any:
    reduced = any_of(
        op, REDUCTIONS, x, axes=axes, keepdims=keepdims, _outputs=["reduced"], **others
    )
    return any_of(op, VIEWS, reduced, **ANY)


@rule(_reduce_and_view, exact=True)
def keep_dimensions(op: Op, x: Value, axes: Any, keepdims: int, others: Any, reduced: Value) -> Any:
    """Let a reduction keep or drop its axes, in place of the view that follows it."""
    known = axes_of(axes, x.rank)
    if not known or x.shape is None:
        return None
    kept = tuple(1 if axis in known else size for axis, size in enumerate(x.shape))
    dropped = tuple(size for axis, size in enumerate(x.shape) if axis not in known)
    if op.root.shape != (dropped if keepdims else kept):
        return None
    reduce = getattr(op, reduced.node.target.op_type)
    return reduce(x, axes=axes, keepdims=int(not keepdims), **others)


def _reduction_chain(op: Op, x: Any, first: Any, second: Any, kept: Any, keepdims: Any) -> Any:
    return either(
        *(
            reduce(
                reduce(x, axes=first, keepdims=kept, **ANY), axes=second, keepdims=keepdims, **ANY
            )
            for reduce in (op.ReduceMax, op.ReduceMean, op.ReduceMin, op.ReduceSum)
        )
    )


@rule(_reduction_chain, exact=False)
def reduction_chain(op: Op, x: Value, first: Any, second: Any, kept: int, keepdims: int) -> Any:
    """Two reductions of one kind become one over the axes of both."""
    inner = axes_of(first, x.rank)
    if not inner or x.shape is None or kept != keepdims or not is_float(x) or is_half(x):
        return None
    left = [axis for axis in range(len(x.shape)) if kept or axis not in inner]
    if not (outer := axes_of(second, len(left))):
        return None
    axes = sorted({*inner, *(left[axis] for axis in outer)})
    precision.refuse_before_step(op)
    return getattr(op, op_type_of(op.root.node))(x, axes=axes, keepdims=keepdims)


RULES = (keep_dimensions, reduction_chain)
