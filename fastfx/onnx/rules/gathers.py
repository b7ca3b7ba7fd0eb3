"""Rules for Gather with constant indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastfx.onnx.rules.kinds import VIEWS
from fastfx.onnx.rules.reading import (
    Op,
    any_of,
    axis_of,
    integers,
    producer,
    rule,
    static_size,
)
from fastfx.onnx.rules.slices import MAX_INDICES, has_long_runs, part_holding
from fastfx.onnx.rules.views import find_view
from fastfx.rewrite import ANY, Value


def _positions(x: Value, indices: Value, axis: int) -> list[int] | None:
    """Return a Gather's indices as counted from the front, if they are known and in range."""
    size, given = x.shape and x.shape[axis], integers(indices)
    if given is None or not isinstance(size, int) or not all(-size <= n < size for n in given):
        return None
    return [n % size for n in given]


@rule(lambda op, x, indices, axis: op.Gather(x, indices, axis=axis), exact=True)
def whole_gather(op: Op, x: Value, indices: Value, axis: int) -> Any:
    """A Gather of every position in order is a view."""
    along = axis_of(axis, x.rank) if indices.is_constant else None
    if along is None or x.shape is None or static_size(indices.shape) != x.shape[along]:
        return None
    positions = _positions(x, indices, along)
    if positions is None or positions != list(range(len(positions))):
        return None
    view = find_view(x.shape, op.root.shape)
    return view and view.of(op, x)


def _view_of_gather(op: Op, x: Any, indices: Any, axis: Any) -> Any:
    return any_of(op, VIEWS, op.Gather(x, indices, axis=axis), **ANY)


@rule(_view_of_gather, exact=True)
def view_of_gather(op: Op, x: Value, indices: Value, axis: int) -> Any:
    """Reshape the indices in place of the result."""
    along, shape = axis_of(axis, x.rank), op.root.shape
    if along is None or x.shape is None or shape is None or not indices.is_constant:
        return None
    before, after = x.shape[:along], x.shape[along + 1 :]
    middle = shape[along : len(shape) - len(after)]
    count = static_size(middle)
    if shape != (*before, *middle, *after) or not count or count != static_size(indices.shape):
        return None
    return op.Gather(x, op.Reshape(indices, list(middle)), axis=along)


def _gather_chain(op: Op, x: Any, first: Any, second: Any, axis: Any) -> Any:
    return op.Gather(op.Gather(x, first, axis=axis), second, axis=axis)


@rule(_gather_chain, exact=True)
def gather_chain(op: Op, x: Value, first: Value, second: Value, axis: int) -> Any:
    if first.rank == 1 and first.is_constant and second.is_constant:
        return op.Gather(x, op.Gather(first, second), axis=axis)
    return None


def _gather_of_concat(op: Op, indices: Any, axis: Any) -> Any:
    return op.Gather(op.Concat(*ANY, axis=ANY, _outputs=["joined"]), indices, axis=axis)


@rule(_gather_of_concat, exact=True, shared=True)
def gather_of_concat(op: Op, joined: Value, indices: Value, axis: int) -> Any:
    concat, along = producer(op, joined), axis_of(axis, joined.rank)
    if concat is None or along is None or (positions := _positions(joined, indices, along)) is None:
        return None
    if (found := part_holding(concat, along, positions)) is None:
        return None
    part, start = found
    within = np.array(positions, np.int64).reshape(indices.shape or ()) - start
    return op.Gather(part, within, axis=along)


def _gather_of_transpose(op: Op, x: Any, perm: Any, index: Any, axis: Any) -> Any:
    return op.Gather(op.Transpose(x, perm=perm), index, axis=axis)


@rule(_gather_of_transpose, exact=True, shared=True)
def gather_of_transpose(op: Op, x: Value, perm: list[int], index: Value, axis: int) -> Any:
    """Skip a Transpose that moves only the axis that is indexed away."""
    along = axis_of(axis, len(perm))
    if along is None or index.rank != 0:
        return None
    others = perm[:along] + perm[along + 1 :]
    return op.Gather(x, index, axis=perm[along]) if others == sorted(others) else None


def _repeats(op: Op, x: Any) -> Any:
    spaced = any_of(op, VIEWS, x, _outputs=["spaced"], **ANY)
    return op.Reshape(op.Expand(spaced, ANY, _outputs=["repeated"]), **ANY)


@rule(_repeats, exact=True)
def repeat_interleave(op: Op, x: Value, spaced: Value, repeated: Value) -> Any:
    """Unsqueeze, Expand and Reshape that repeat each row, as for grouped attention heads."""
    if x.shape is None or repeated.shape is None or repeated.rank != len(x.shape) + 1:
        return None
    for axis, size in enumerate(x.shape):
        before, times, after = x.shape[:axis], repeated.shape[axis + 1], x.shape[axis + 1 :]
        if (
            isinstance(size, int)
            and isinstance(times, int)
            and 0 < size * times <= MAX_INDICES
            and spaced.shape == (*before, size, 1, *after)
            and repeated.shape == (*before, size, times, *after)
            and op.root.shape == (*before, size * times, *after)
            and has_long_runs(x, axis)
        ):
            return op.Gather(x, [n // times for n in range(size * times)], axis=axis)
    return None


RULES = (
    whole_gather,
    gather_of_concat,
    gather_of_transpose,
    gather_chain,
    view_of_gather,
    repeat_interleave,
)
