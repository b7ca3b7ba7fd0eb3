"""Merge a Pad into the next Pad, or into an operator that pads its input itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fastfx.onnx.rules import precision
from fastfx.onnx.rules.reading import (
    Call,
    Op,
    any_of,
    axes_of,
    fill_value,
    integers,
    producer,
    root_call,
    rule,
)
from fastfx.onnx.shapes.sizes import low
from fastfx.rewrite import ANY, Value


class Padding(NamedTuple):
    """What a Pad in constant mode adds before and after each axis, and the number that it adds."""

    before: list[int]
    after: list[int]
    number: Any

    @staticmethod
    def of(op: Op, call: Call | None) -> Padding | None:
        """Describe a Pad that crops nothing."""
        if call is None or call.get("mode") != "constant":
            return None
        pads, axes, rank = integers(call.get("pads")), call.get("axes"), call.inputs[0].rank
        if pads is None or min(pads, default=-1) < 0 or (axes is not None and rank is None):
            return None
        rank = len(pads) // 2 if rank is None else rank
        axes = axes_of(range(rank) if axes is None else axes, rank)
        given = call.get("constant_value")
        number = np.float32(call.get("value") or 0) if given is None else fill_value(op, given)
        if axes is None or number is None or len(pads) != 2 * len(axes):
            return None
        sides = (dict(zip(axes, half, strict=False)) for half in (pads, pads[len(axes) :]))
        before, after = ([side.get(axis, 0) for axis in range(rank)] for side in sides)
        return Padding(before, after, number)


@rule(lambda op, x: op.Pad(op.Pad(x, _outputs=["padded"], **ANY), **ANY), exact=True)
def pad_chain(op: Op, x: Value, padded: Value) -> Any:
    outer = root_call(op)
    first, second = Padding.of(op, producer(op, padded)), Padding.of(op, outer)
    if first is None or second is None or len(first.before) != len(second.before):
        return None
    if first.number != second.number or np.signbit(float(first.number)) != np.signbit(
        float(second.number)
    ):
        return None
    pads = np.add(first.before + first.after, second.before + second.after).tolist()
    return op.Pad(
        x, pads=pads, constant_value=outer.get("constant_value"), value=outer.get("value")
    )


def _padded_window(op: Op, x: Any, rest: Any, attributes: Any) -> Any:
    padded = op.Pad(x, _outputs=["padded"], **ANY)
    return any_of(op, ("AveragePool", "Conv", "MaxPool"), padded, *rest, **attributes)


@rule(_padded_window, exact=False)
def merge_pad(op: Op, x: Value, padded: Value, rest: list[Value], attributes: Any) -> Any:
    """A runtime may pick another kernel, and so add in another order."""
    call, padding = root_call(op), Padding.of(op, producer(op, padded))
    if padding is None or any(padding.before[:2] + padding.after[:2]):
        return None
    if padding.number != (-np.inf if call.op_type == "MaxPool" else 0):
        return None
    added = padding.before[2:] + padding.after[2:]
    own = call.get("pads") or [0] * len(added)
    if call.get("auto_pad") not in ("NOTSET", "VALID") or len(own) != len(added):
        return None
    pads = np.add(own, added).tolist()
    changes = {"pads": pads, "auto_pad": None}
    if call.op_type != "Conv" and not _pool_can_pad(call, x, pads):
        return None
    if call.op_type == "AveragePool":
        if any(own) and not call.get("count_include_pad"):
            return None
        changes["count_include_pad"] = 1
    precision.refuse_quantized(x)
    return getattr(op, call.op_type)(x, *rest, **{**attributes, **changes})


def _pool_can_pad(pool: Call, x: Value, pads: list[int]) -> bool:
    """Tell whether a pool takes some padding of `x` as it would take zeros or -inf in its input.

    Unlike a convolution, it refuses an empty axis and a window that lies wholly in its padding.
    Where the last window starts, and what an overhanging one divides by, also depend on its pads.
    """
    kernel, lengths = pool.get("kernel_shape") or [], (x.shape or ())[2:]
    if pool.get("ceil_mode") or set(pool.get("dilations") or [1]) != {1}:
        return False
    if not pool.value.node.target.single or not len(pads) == 2 * len(kernel) == 2 * len(lengths):
        return False
    axes = zip(lengths, kernel, pads, pads[len(kernel) :], strict=False)
    return all(
        max(before, after) < taps and low(length) >= max(1, taps - before - after)
        for length, taps, before, after in axes
    )


RULES = (pad_chain, merge_pad)
