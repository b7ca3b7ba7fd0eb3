"""Conversions between element types."""

from __future__ import annotations

import numpy as np

from fastfx.onnx.kernels.dtypes import DType
from fastfx.onnx.kernels.operands import (
    BOOL,
    INTEGER,
    NUMBER,
    STRING,
    element_type,
    expect,
    is_float,
)
from fastfx.onnx.kernels.registry import Array, Declined, kernel


def convert(x: Array, dtype: DType) -> Array:
    """Return ``x`` as ``dtype``, where every runtime gives the same values."""
    if x.dtype == dtype:
        return x
    if x.dtype.kind in INTEGER and dtype.kind == STRING:
        return x.astype(np.bytes_).astype(dtype)
    if STRING in (x.dtype.kind, dtype.kind):
        raise Declined("runtimes format and parse numbers differently")
    expect(NUMBER + BOOL, x)
    if dtype.kind not in NUMBER + BOOL:
        raise Declined(f"there is no cast to {dtype}")
    if is_float(x) and dtype.kind in INTEGER:
        _refuse_out_of_range(x, dtype)
    result = x.astype(dtype)
    if x.dtype == np.float64 and dtype == np.float16:
        rounded_twice = x.astype(np.float32).astype(dtype)
        if not np.array_equal(result, rounded_twice, equal_nan=True):
            raise Declined("runtimes that go through float32 round a value differently")
    return result


def _refuse_out_of_range(x: Array, dtype: DType) -> None:
    limits = np.iinfo(dtype)
    # Python compares a float with an int exactly, and NaN fails both tests.
    if x.size and not (limits.min - 1 < float(x.min()) and float(x.max()) < limits.max + 1):
        raise Declined(f"a value is NaN or out of range for {dtype}")


# saturate and round_mode concern only the 8-bit floats, which are never produced.
@kernel("Cast")
def _cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, element_type(to))


@kernel("CastLike", 15)
def _cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, like.dtype)


@kernel("BitCast", 26)
def _bit_cast(x: Array, *, to: int) -> Array:
    dtype = element_type(to)
    if dtype.itemsize != x.itemsize or STRING in (x.dtype.kind, dtype.kind):
        raise Declined(f"{x.dtype} cannot be reinterpreted as {dtype}")
    if dtype.kind == BOOL and (x.view(np.uint8) > 1).any():
        raise Declined("a byte other than 0 or 1 is no boolean")
    return x.view(dtype)
