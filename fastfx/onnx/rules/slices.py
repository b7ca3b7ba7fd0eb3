"""Rules for cutting tensors up and joining them: Slice, Split and Concat."""

from __future__ import annotations

from itertools import chain
from operator import getitem
from typing import Any, NamedTuple

from fastfx.onnx.rules.reading import (
    Call,
    Op,
    axes_of,
    axis_of,
    has_one_use,
    integers,
    op_type_of,
    producer,
    root_call,
    rule,
    static_size,
)
from fastfx.rewrite import ANY, Value

_END = 2**63 - 1
#: A Gather replaces other moves only if it copies runs of so many elements, or it would be slower.
MIN_RUN = 8
MAX_INDICES = 128
_MAX_SIBLINGS = 16


def windows(call: Call | None) -> dict[int, slice] | None:
    """Return what a Slice takes of each axis that it names, if all that is constant and forward."""
    if call is None or call.op_type != "Slice":
        return None
    starts, ends = integers(call.get("starts")), integers(call.get("ends"))
    if starts is None or ends is None:
        return None
    axes, steps = call.get("axes"), call.get("steps")
    axes = axes_of(range(len(starts)) if axes is None else axes, call.inputs[0].rank)
    steps = [1] * len(starts) if steps is None else integers(steps)
    if axes is None or steps is None or min(steps, default=1) < 1:
        return None
    if not len(starts) == len(ends) == len(axes) == len(steps):
        return None
    return dict(zip(axes, map(slice, starts, ends, steps), strict=True))


def taken_range(call: Call | None) -> tuple[int, range] | None:
    """Return the axis and the positions that a Slice takes, if it cuts one axis of a fixed size."""
    taken = windows(call)
    if call is None or taken is None or len(taken) != 1 or call.inputs[0].shape is None:
        return None
    ((axis, window),) = taken.items()
    size = call.inputs[0].shape[axis]
    return (axis, range(size)[window]) if isinstance(size, int) else None


class Piece(NamedTuple):
    """An unbroken stretch of one axis of a tensor."""

    whole: Value
    axis: int
    start: Any
    stop: Any


def _piece(op: Op, value: Value) -> Piece | None:
    """Return the stretch that a Slice, or an output of a Split, holds."""
    if value.node.target is not getitem:
        call = producer(op, value, ("Slice",))
        if call is None or (cut := taken_range(call)) is None or not cut[1] or cut[1].step != 1:
            return None
        return Piece(call.inputs[0], cut[0], cut[1].start, cut[1].stop)
    split, position = value.node.args
    call = producer(op, op.value_of(split), ("Split",))
    axis = call and axis_of(call.get("axis"), call.inputs[0].rank)
    outputs = call and call.value.type.facts.items
    if call is None or axis is None or not outputs or any(part.shape is None for part in outputs):
        return None
    start = sum(part.shape[axis] for part in outputs[:position])
    return Piece(call.inputs[0], axis, start, start + outputs[position].shape[axis])


def _share_out(pieces: list[Piece]) -> bool:
    """Tell whether pieces cover their axis once, in this order."""
    shape = pieces[0].whole.shape
    starts, stops = [piece.start for piece in pieces], [piece.stop for piece in pieces]
    return shape is not None and [*starts, shape[pieces[0].axis]] == [0, *stops]


def has_long_runs(x: Value, axis: int) -> bool:
    """Tell whether a Gather along an axis would copy many elements at a time."""
    return x.shape is not None and (static_size(x.shape[axis + 1 :]) or MIN_RUN) >= MIN_RUN


def _slice(op: Op, x: Value, taken: dict[int, slice]) -> Any:
    parts = taken.values()
    steps = [part.step for part in parts]
    return op.Slice(
        x,
        starts=[part.start for part in parts],
        ends=[part.stop for part in parts],
        axes=list(taken),
        steps=None if set(steps) == {1} else steps,
    )


@rule(lambda op, x: op.Slice(x, **ANY), exact=True)
def whole_slice(op: Op, x: Value) -> Value | None:
    call = root_call(op)
    if x.shape is None:
        taken = windows(call)
        return x if taken and all(part == slice(0, _END, 1) for part in taken.values()) else None
    steps = [] if call.get("steps") is None else integers(call.get("steps"))
    return (
        x if x.shape == op.root.shape and steps is not None and min(steps, default=1) > 0 else None
    )


@rule(
    lambda op, x: op.Slice(op.Slice(x, _outputs=["inner"], **ANY), **ANY), exact=True, shared=True
)
def slice_chain(op: Op, x: Value, inner: Value) -> Any:
    first, second = windows(producer(op, inner)), windows(root_call(op))
    if first is None or second is None:
        return None
    taken = first | second
    for axis in first.keys() & second.keys():
        size = x.shape and x.shape[axis]
        if not isinstance(size, int):
            return None
        both = range(size)[first[axis]][second[axis]]
        taken[axis] = slice(both[0], both[-1] + 1, min(both.step, size)) if both else slice(0, 0, 1)
    return _slice(op, x, taken)


def part_holding(concat: Call, axis: int, positions: list[int]) -> tuple[Value, int] | None:
    """Return the input of a Concat that holds all of some positions, and where that starts."""
    if not positions or axis_of(concat.get("axis"), concat.value.rank) != axis:
        return None
    start = 0
    for part in concat.inputs:
        size = part.shape and part.shape[axis]
        if not isinstance(size, int):
            return None
        if start <= min(positions) and max(positions) < start + size:
            return part, start
        start += size
    return None


@rule(
    lambda op: op.Slice(op.Concat(*ANY, axis=ANY, _outputs=["joined"]), **ANY),
    exact=True,
    shared=True,
)
def slice_of_concat(op: Op, joined: Value) -> Any:
    concat, cut = producer(op, joined), taken_range(root_call(op))
    if concat is None or cut is None or not (taken := cut[1]):
        return None
    if (found := part_holding(concat, cut[0], [taken[0], taken[-1]])) is None:
        return None
    part, start = found
    return _slice(op, part, {cut[0]: slice(taken[0] - start, taken[-1] + 1 - start, taken.step)})


@rule(lambda op, parts, axis: op.Concat(*parts, axis=axis), exact=True)
def concat_chain(op: Op, parts: list[Value], axis: int) -> Any:
    """Take in the inputs of inner Concats, and leave out those that are empty.

    Only the last of a chain does so, or the time would be quadratic.
    """
    rank = op.root.rank
    along = axis_of(axis, rank)

    def joining(value: Value) -> Call | None:
        """Return the call that gives a value, if it is a Concat along the root's axis."""
        call = producer(op, value, ("Concat",))
        other = call and call.get("axis")
        return call if other == axis or axis_of(other, rank) == along is not None else None

    if _is_read_once(op.root) and joining(op.value_of(next(iter(op.root.node.users)))):
        return None
    flat: list[Value] = []
    pending = parts[::-1]
    while pending:
        part = pending.pop()
        if (inner := joining(part)) and _is_read_once(part):
            pending += inner.inputs[::-1]
        elif along is None or part.shape is None or part.shape[along : along + 1] != (0,):
            flat.append(part)
    return op.Concat(*flat, axis=axis) if flat and flat != parts else None


def _is_read_once(value: Value) -> bool:
    """Tell whether a value is just one input of one node."""
    return has_one_use(value) and next(iter(value.node.users)).args.count(value.node) == 1


@rule(lambda op, parts, axis: op.Concat(*parts, axis=axis), exact=True)
def concat_of_pieces(op: Op, parts: list[Value], axis: int) -> Any:
    """Pieces of one tensor, joined again, are that tensor, or a Gather of it as after a roll."""
    along = axis_of(axis, op.root.rank)
    pieces: list[Piece] = []
    for part in parts:
        piece = _piece(op, part)
        if piece is None or piece.axis != along or piece.whole != (pieces or [piece])[0].whole:
            return None
        pieces.append(piece)
    x, axis = pieces[0].whole, pieces[0].axis
    if _share_out(pieces):
        return x
    if not all(isinstance(end, int) for piece in pieces for end in (piece.start, piece.stop)):
        return None
    taken = [range(piece.start, piece.stop) for piece in pieces]
    if sum(map(len, taken)) > MAX_INDICES or not all(map(has_one_use, parts)):
        return None
    return op.Gather(x, list(chain(*taken)), axis=axis) if has_long_runs(x, axis) else None


@rule(lambda op, x: op.Slice(x, **ANY), exact=True)
def slices_to_split(op: Op, x: Value) -> Any:
    """Each of the Slices that share out an axis becomes the same Split, and CSE keeps one."""
    if not 1 < len(x.node.users) <= _MAX_SIBLINGS or x.type.facts.elements is not None:
        return None
    if (own := _piece(op, op.root)) is None:
        return None
    siblings = {own}
    for user in x.node.users:
        for value in user.users if op_type_of(user) == "Split" else (user,):
            piece = _piece(op, op.value_of(value))
            if piece is not None and (piece.whole, piece.axis) == (x, own.axis):
                siblings.add(piece)
    if not all(isinstance(end, int) for piece in siblings for end in (piece.start, piece.stop)):
        return None
    pieces = sorted(siblings, key=lambda piece: (piece.start, piece.stop))
    if len(pieces) < 2 or not _share_out(pieces):
        return None
    split = [piece.stop - piece.start for piece in pieces]
    return op.Split(x, split=split, axis=own.axis, _outputs=len(split))[pieces.index(own)]


RULES = (whole_slice, slice_chain, slice_of_concat, slices_to_split, concat_chain, concat_of_pieces)
