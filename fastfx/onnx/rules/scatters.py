"""Replace the ScatterND that exporters write for `x[..., a:b] = y`, and its table of indices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx.rules.reading import Op, rule, static_size
from fastfx.onnx.rules.views import find_view
from fastfx.rewrite import Value

_MAX_INDICES = 1 << 22


@rule(lambda op, x, indices, y: op.ScatterND(x, indices, y), exact=True)
def scatter_of_slice(op: Op, x: Value, indices: Value, y: Value) -> Any:
    """Join `y` with what lies around it, unless that takes more nodes than go."""
    if op.root.is_constant or x.shape is None or not (block := _block(x, indices)):
        return None
    view = find_view(y.shape, (*map(len, block), *x.shape[len(block) :]))
    cut = [axis for axis, taken in enumerate(block) if len(taken) != x.shape[axis]]
    if view is None or len(cut) > 1:
        return None
    if not cut:
        return view.of(op, y)
    (axis,) = cut
    before, after = (0, block[axis].start), (block[axis].stop, x.shape[axis])
    added = bool(view.op_type) + sum(start != end for start, end in (before, after))
    if added > _own_nodes(indices.node, added):
        return None
    left, right = (
        [op.Slice(x, starts=[start], ends=[end], axes=[axis])] if start != end else []
        for start, end in (before, after)
    )
    return op.Concat(*left, view.of(op, y), *right, axis=axis)


def _block(x: Value, indices: Value) -> list[range] | None:
    """Return a range for each indexed axis, if the indices run through their product in order."""
    count = static_size(indices.shape) if indices.is_constant and indices.rank else None
    if not count or count > _MAX_INDICES or (table := indices.constant) is None:
        return None
    depth = table.shape[-1]
    lengths = (x.shape or ())[:depth]
    if len(lengths) < depth or not static_size(lengths):
        return None
    rows = table.reshape(-1, depth)
    first, last = rows[0].tolist(), rows[-1].tolist()
    if not all(0 <= a <= b < length for a, b, length in zip(first, last, lengths, strict=True)):
        return None
    block = [range(a, b + 1) for a, b in zip(first, last, strict=True)]
    if math.prod(map(len, block)) != len(rows):
        return None
    columns = np.moveaxis(rows.reshape(*map(len, block), depth), -1, 0)
    in_order = all((a == b).all() for a, b in zip(columns, np.ix_(*block), strict=True))
    return block if in_order else None


def _own_nodes(value: Node, enough: int) -> int:
    """Count the calls that would go with a value's only use, until there are enough."""
    count, pending = 0, [value]
    while pending and count < enough:
        node = pending.pop()
        if node.op == "call_function" and len(node.users) == 1:
            count += 1
            pending += node.all_input_nodes
    return count


RULES = (scatter_of_slice,)
