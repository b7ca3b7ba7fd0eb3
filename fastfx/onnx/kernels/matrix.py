"""Matrix products. Floats accumulate in float64, and integers in their own type."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial
from itertools import product

import numpy as np

from fastfx.onnx.kernels.operands import FLOAT, NUMBER, expect, is_float
from fastfx.onnx.kernels.precision import refuse_extremes, refuse_large_integers
from fastfx.onnx.kernels.registry import Array, Declined, kernel

_TILE = 512  # rows and columns: only this much of a large product is held in float64 at a time


def _widened(x: Array) -> Array:
    return x.astype(np.float64, copy=False) if is_float(x) else x


def _product_shape(a: Array, b: Array) -> tuple[int, ...]:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise Declined(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + columns


def _product(
    a: Array, b: Array, alpha: float = 1, c: Array | None = None, beta: float = 1
) -> Array:
    """Return ``alpha * a @ b + beta * c``, rounded once."""
    refuse_extremes(a, b, c)
    shape = _product_shape(a, b)
    a, b = np.atleast_2d(a), b if b.ndim > 1 else b[:, None]
    result = np.empty(_product_shape(a, b), a.dtype)
    if c is not None:
        c = np.broadcast_to(c, shape).reshape(result.shape)
    corners = product(*(range(0, n, _TILE) for n in result.shape[-2:])) if result.size else ()
    for top, left in corners:
        rows, columns = slice(top, top + _TILE), slice(left, left + _TILE)
        tile = alpha * (_widened(a[..., rows, :]) @ _widened(b[..., columns]))
        if c is not None and beta:
            tile += beta * _widened(c[..., rows, columns])
        result[..., rows, columns] = tile
    return result.reshape(shape)


def _mat_mul_bytes(a: Array, b: Array) -> int:
    return math.prod(_product_shape(a, b)) * a.itemsize


def _mat_mul_work(a: Array, b: Array) -> int:
    return math.prod(_product_shape(a, b)) * a.shape[-1]


@kernel("MatMul", size=_mat_mul_bytes, work=_mat_mul_work)
def _mat_mul(a: Array, b: Array) -> Array:
    expect(NUMBER, a, b)
    return _product(a, b)


def _factors(
    a: Array, b: Array, c: Array | None = None, /, *, transA: int = 0, transB: int = 0, **_: object
) -> tuple[Array, Array]:
    if b.ndim != 2:
        raise Declined("B is not a matrix")
    return a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b


@kernel(
    "Gemm",
    size=lambda *inputs, **attributes: _mat_mul_bytes(*_factors(*inputs, **attributes)),
    work=lambda *inputs, **attributes: _mat_mul_work(*_factors(*inputs, **attributes)),
)
def _gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    expect(NUMBER, a, b, c)
    a, b = _factors(a, b, transA=transA, transB=transB)
    if is_float(a):
        return _product(a, b, alpha, c, beta)
    if alpha != 1 or beta != 1:
        raise Declined("the rounding of scaled integers is undefined")
    return _product(a, b, c=c)


def _einsum_lengths(operands: tuple[Array, ...], equation: str) -> tuple[int, int]:
    """Return how many elements an equation gives, and how many terms their sums have in all."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    lengths: dict[str, int] = {}
    batches = []
    for term, x in zip(inputs.split(","), operands, strict=True):
        head, _, tail = term.partition("...")
        end = x.ndim - len(tail)
        batches.append(x.shape[len(head) : end])
        for label, length in zip(head + tail, x.shape[: len(head)] + x.shape[end:], strict=True):
            if lengths.get(label, 1) == 1:
                lengths[label] = length
    kept = output if arrow else [label for label, uses in Counter(inputs).items() if uses == 1]
    batch = math.prod(np.broadcast_shapes(*batches))
    elements = math.prod(length for label, length in lengths.items() if label in kept)
    return batch * elements, batch * math.prod(lengths.values())


@kernel(
    "Einsum",
    12,
    size=lambda *operands, equation: _einsum_lengths(operands, equation)[0] * operands[0].itemsize,
    work=lambda *operands, equation: _einsum_lengths(operands, equation)[1],
)
def _einsum(*operands: Array, equation: str) -> Array:
    expect(NUMBER, *operands)
    refuse_extremes(*operands)
    contract = partial(np.einsum, equation.replace(" ", ""), optimize="greedy")
    if not is_float(operands[0]):
        magnitudes = (np.abs(x, dtype=np.float64) for x in operands)
        refuse_large_integers(contract(*magnitudes), operands[0])
    result = contract(*map(_widened, operands))
    return np.asarray(result).astype(operands[0].dtype, copy=False)


@kernel(
    "Det",
    11,
    size=lambda x: math.prod(x.shape[:-2]) * x.itemsize,
    work=lambda x: x.size * x.shape[-1],
)
def _det(x: Array) -> Array:
    expect(FLOAT, x)
    refuse_extremes(x)
    return np.linalg.det(_widened(x)).astype(x.dtype)
