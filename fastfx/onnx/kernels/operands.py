"""Reading and checking a node's operands. NumPy would promote, wrap around or guess instead."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastfx.onnx.kernels import dtypes
from fastfx.onnx.kernels.registry import Array, Declined

# Sets of element types, as the letters of ``dtype.kind``. bfloat16 is of kind V.
BOOL = "b"
STRING = "O"
INTEGER = "iu"
FLOAT = "fV"
SIGNED = "i" + FLOAT
NUMBER = INTEGER + FLOAT
ANY = NUMBER + BOOL + STRING + "c"

MAX_RANK = 64  # NumPy's own limit


def expect(kinds: str, first: Array, *others: Array | None) -> None:
    """Decline unless the operands that are present share one dtype, of one of ``kinds``."""
    dtype = first.dtype
    if dtype.kind not in kinds:
        raise Declined(f"not evaluated for {'string' if dtype.kind == STRING else dtype} inputs")
    for other in others:
        if other is not None and other.dtype != dtype:
            raise Declined(f"inputs of different types, {dtype} and {other.dtype}")


def is_float(x: Array) -> bool:
    """Tell whether ``x`` holds real floating-point numbers."""
    return x.dtype.kind in FLOAT


def element_type(number: int) -> dtypes.DType:
    """Return the dtype that an attribute names."""
    dtype = dtypes.to_numpy(number)
    if dtype is None:
        raise Declined(f"element type {number} is quantized or unknown")
    return dtype


def scalar(x: Array) -> Array:
    """Return a one-element operand as a 0-d array."""
    if x.size != 1 or x.ndim > 1:
        raise Declined(f"an input of shape {list(x.shape)} where a scalar belongs")
    return x.reshape(())


def integer(x: Array) -> int:
    """Return the value of a one-element integer operand."""
    expect(INTEGER, x)
    return int(scalar(x))


def integers(x: Array) -> list[int]:
    """Return the values of an operand that lists axes, sizes or bounds."""
    expect(INTEGER, x)
    if x.ndim > 1:
        raise Declined(f"an input of shape {list(x.shape)} where a list belongs")
    return x.reshape(-1).tolist()


def dimensions(x: Array) -> list[int]:
    """Return the values of an operand that is a shape."""
    if x.size > MAX_RANK:
        raise Declined(f"a shape of {x.size} dimensions")
    shape = integers(x)
    if min(shape, default=0) < 0:
        raise Declined("a negative dimension")
    return shape


def axis_index(axis: int, rank: int) -> int:
    """Return ``axis`` counted from the front."""
    if not -rank <= axis < rank:
        raise Declined(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axis_indices(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Return distinct ``axes`` counted from the front."""
    indices = tuple(axis_index(axis, rank) for axis in axes)
    if len(set(indices)) != len(indices):
        raise Declined("an axis is repeated")
    return indices


def along(axis: int, index: slice | Array) -> tuple[slice | Array, ...]:
    """Return the subscript that applies ``index`` to one non-negative axis."""
    return (*[slice(None)] * axis, index)


def leading(indices: Iterable[slice | Array]) -> tuple[Any, ...]:
    """Return the subscript for the first axes. It selects an array, even of a single string."""
    return (*indices, ...)


def broadcast_bytes(first: Array, *others: Array, **_: object) -> int:
    """Estimate an element-wise result that has the type of its first operand."""
    shape = first.shape
    for other in others:
        if other.shape != shape:
            shape = np.broadcast_shapes(shape, other.shape)
    return math.prod(shape) * first.itemsize


def refuse_nan(*operands: Array) -> None:
    """Decline an operator that orders its operands: the spec gives NaN no place in the order."""
    if any(is_float(x) and np.isnan(x).any() for x in operands):
        raise Declined("runtimes order NaN differently")


def refuse_mixed_zeros(*operands: Array) -> None:
    """Decline an operator that picks among equal values, where it could pick 0.0 or -0.0."""
    if is_float(operands[0]):
        signs = [np.signbit(x[x == 0]) for x in operands]
        if any(sign.any() for sign in signs) and not all(sign.all() for sign in signs):
            raise Declined("runtimes order 0.0 and -0.0 differently")
