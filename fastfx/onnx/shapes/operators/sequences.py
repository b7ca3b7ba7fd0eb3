"""Sequences whose length is known, as exporters write them for `split`, `chunk` and `unbind`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fastfx.onnx.kernels.operands import axis_index
from fastfx.onnx.shapes.facts import INT64, MAX_ELEMENTS, Facts, Unknown, static
from fastfx.onnx.shapes.operators.movement import concat
from fastfx.onnx.shapes.operators.reshaping import unsqueeze
from fastfx.onnx.shapes.registry import Inferred, fixed, require, shape_rule
from fastfx.onnx.shapes.sizes import Size, maximum

_NO_TENSOR = fixed(0)


def items_of(sequence: Facts) -> tuple[Facts, ...]:
    """Return the tensors of a sequence, or raise Unknown."""
    if sequence.items is None:
        raise Unknown
    return sequence.items


def _sequence(items: Sequence[Facts]) -> Facts:
    if len(items) > MAX_ELEMENTS:
        raise Unknown
    return Facts(items=tuple(items))


def _position(position: Facts, length: int, last: int) -> int:
    (index,) = static(position.listed)
    if not -length <= index <= last:
        raise Unknown
    return index + length if index < 0 else index


@shape_rule("SequenceConstruct SequenceEmpty", _NO_TENSOR)
def _construct(*items: Facts, dtype: int = 1) -> Facts:
    return _sequence(items)


@shape_rule("SplitToSequence", _NO_TENSOR)
def _split(x: Facts, split: Facts | None = None, /, *, axis: int = 0, keepdims: int = 1) -> Facts:
    axis = axis_index(axis, len(x.dims))
    if split is not None and not keepdims:  # Runtimes differ on whether it then counts.
        raise Unknown
    parts: list[Size]
    if split is not None and split.dims:
        parts = [maximum(size, 0) for size in split.listed]
    else:
        length, chunk = static([x.dims[axis], *([1] if split is None else split.listed)])
        require(chunk > 0)
        starts = range(0, length, chunk)[: MAX_ELEMENTS + 1]
        parts = [min(chunk, length - start) for start in starts]
    before, after = x.dims[:axis], x.dims[axis + 1 :]
    return _sequence(
        [Facts(x.element_type, before + (part,) * bool(keepdims) + after) for part in parts]
    )


@shape_rule("SequenceInsert", _NO_TENSOR)
def _insert(sequence: Facts, x: Facts, position: Facts | None = None, /) -> Facts:
    items = items_of(sequence)
    at = len(items) if position is None else _position(position, len(items), len(items))
    return _sequence([*items[:at], x, *items[at:]])


@shape_rule("SequenceErase", _NO_TENSOR)
def _erase(sequence: Facts, position: Facts | None = None, /) -> Facts:
    items = items_of(sequence)
    at = len(items) - 1 if position is None else _position(position, len(items), len(items) - 1)
    return _sequence([*items[:at], *items[at + 1 :]])


def _item_type(inputs: Sequence[Facts | None], attributes: Mapping[str, Any]) -> int:
    items = inputs[0].items if inputs and inputs[0] else None
    return items[0].element_type if items else 0


@shape_rule("SequenceAt", _item_type)
def _at(sequence: Facts, position: Facts) -> Facts:
    items = items_of(sequence)
    return items[_position(position, len(items), len(items) - 1)]


@shape_rule("SequenceLength", fixed(INT64))
def _length(sequence: Facts) -> Inferred:
    return ()


@shape_rule("ConcatFromSequence", _item_type)
def _concat(sequence: Facts, *, axis: int, new_axis: int = 0) -> Inferred:
    items = items_of(sequence)
    if new_axis:
        items = tuple(Facts(0, unsqueeze(item, axes=[axis])) for item in items)
    return concat(*items, axis=axis)
