"""Sequences and optionals. They cannot be stored, but the tensors that are taken from them can."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from fastfx.onnx.kernels.operands import ANY, along, axis_index, expect, integer, integers
from fastfx.onnx.kernels.registry import Array, Container, Declined, kernel

_MAX_ITEMS = 1 << 14


def _tensors(sequence: Container) -> tuple[Array, ...]:
    if sequence.is_optional:
        raise Declined("an optional where a sequence belongs")
    return sequence.items


def _index(position: Array, length: int, last: int) -> int:
    index = integer(position)
    if not -length <= index <= last:
        raise Declined(f"a position is out of range for a length of {length}")
    return index + length if index < 0 else index


@kernel("SequenceEmpty", 11)
def _empty(*, dtype: int = 1) -> Container:
    return Container(())


@kernel("SequenceConstruct", 11)
def _construct(*tensors: Array) -> Container:
    expect(ANY, *tensors)
    if len(tensors) > _MAX_ITEMS:
        raise Declined(f"a sequence of more than {_MAX_ITEMS:,} tensors")
    return Container(tensors)


@kernel("SequenceInsert", 11)
def _insert(sequence: Container, x: Array, position: Array | None = None, /) -> Container:
    items = _tensors(sequence)
    expect(ANY, x, *items[:1])
    at = len(items) if position is None else _index(position, len(items), len(items))
    return Container((*items[:at], x, *items[at:]))


@kernel("SequenceErase", 11)
def _erase(sequence: Container, position: Array | None = None, /) -> Container:
    items = _tensors(sequence)
    at = _index(np.array(-1) if position is None else position, len(items), len(items) - 1)
    return Container(items[:at] + items[at + 1 :])


@kernel("SequenceAt", 11)
def _at(sequence: Container, position: Array) -> Array:
    items = _tensors(sequence)
    return items[_index(position, len(items), len(items) - 1)]


@kernel("SequenceLength", 11)
def _length(sequence: Container) -> Array:
    return np.array(len(_tensors(sequence)), np.int64)


@kernel("SplitToSequence", 11)
def _split(
    x: Array, split: Array | None = None, /, *, axis: int = 0, keepdims: int = 1
) -> Container:
    axis = axis_index(axis, x.ndim)
    length = x.shape[axis]
    if split is not None and not keepdims:
        raise Declined("runtimes differ on keepdims=0 beside a split")
    if split is not None and split.ndim:
        sizes = integers(split)
    else:
        chunk = 1 if split is None else integer(split)
        sizes = [min(chunk, length - start) for start in range(0, length, chunk)[:_MAX_ITEMS]]
    if min(sizes, default=0) < 0 or sum(sizes) != length:
        raise Declined(f"the parts are too many, or do not add up to {length}")
    ends = accumulate(sizes)
    parts = (x[along(axis, slice(end - n, end))] for n, end in zip(sizes, ends, strict=True))
    return Container(tuple(part if keepdims else part.squeeze(axis) for part in parts))


@kernel("ConcatFromSequence", 11, size=lambda sequence, **_: sequence.nbytes)
def _concat(sequence: Container, *, axis: int, new_axis: int = 0) -> Array:
    items = _tensors(sequence)
    expect(ANY, *items)
    join = np.stack if new_axis else np.concatenate
    return join(items, axis_index(axis, items[0].ndim + bool(new_axis)))


@kernel("Optional", 15)
def _optional(x: Array | Container | None = None, /) -> Container:
    return Container(() if x is None else (x,), is_optional=True)


def _present(x: Array | Container | None) -> tuple[Array | Container, ...]:
    """Return what an optional holds. From opset 18, any other value counts as one that is set."""
    if isinstance(x, Container) and x.is_optional:
        return x.items
    return () if x is None else (x,)


@kernel("OptionalHasElement", 15)
def _has_element(x: Array | Container | None = None, /) -> Array:
    return np.array(bool(_present(x)))


@kernel("OptionalGetElement", 15)
def _get_element(x: Array | Container) -> Array | Container:
    if not _present(x):
        raise Declined("the optional is empty")
    return _present(x)[0]
