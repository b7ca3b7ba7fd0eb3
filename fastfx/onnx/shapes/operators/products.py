"""Matrix products, attention and recurrent layers."""

from __future__ import annotations

from collections import Counter

from fastfx.onnx.shapes.facts import INT32, Facts, Shape, Unknown
from fastfx.onnx.shapes.registry import (
    Disputed,
    Inferred,
    broadcast,
    fixed,
    like,
    require,
    same,
    shape_rule,
)
from fastfx.onnx.shapes.sizes import divide, unknown


def of_rank(x: Facts, rank: int) -> Shape:
    """Return the shape of an input that can have only one rank, even if nothing else says so."""
    dims = tuple(unknown(x.cause) for _ in range(rank)) if x.shape is None else x.shape
    require(len(dims) == rank)
    return dims


def matrix_product(a: Shape, b: Shape) -> Shape:
    """Return the shape of a product as NumPy's `matmul` defines it."""
    same(a[-1], b[-2] if len(b) > 1 else b[0])
    return broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


@shape_rule("MatMul")
@shape_rule("MatMulInteger", fixed(INT32))
def mat_mul(a: Facts, b: Facts, *_: Facts | None) -> Inferred:
    """Multiply the first two inputs."""
    return matrix_product(a.dims, b.dims)


@shape_rule("QLinearMatMul", like(7))
def _quantized_mat_mul(*inputs: Facts) -> Inferred:
    return matrix_product(inputs[0].dims, inputs[3].dims)


@shape_rule("Gemm")
def gemm(
    a: Facts, b: Facts, *_: Facts | None, transA: int = 0, transB: int = 0, **scaling: object
) -> Inferred:
    """Multiply two matrices, either of which may be transposed."""
    left, right = of_rank(a, 2), of_rank(b, 2)
    return matrix_product(left[:: -1 if transA else 1], right[:: -1 if transB else 1])


@shape_rule("Det")
def _det(x: Facts) -> Inferred:
    return x.dims[:-2]


@shape_rule("Einsum")
def _einsum(*operands: Facts, equation: str) -> Inferred:
    terms, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    seen: dict[str, list[Shape]] = {}
    for term, operand in zip(terms.split(","), operands, strict=True):
        dims, spare = operand.dims, len(operand.dims) - len(term.replace(".", ""))
        require(spare == 0 or (spare > 0 and term.count(".") == 1))
        for label in term:
            count = spare if label == "." else 1
            seen.setdefault(label, []).append(dims[:count])
            dims = dims[count:]
    if len(set(map(len, seen.get(".", ())))) > 1:
        raise Unknown
    if not arrow:
        once = [label for label, count in Counter(terms).items() if count == 1 and label.isalpha()]
        if not (terms.islower() or terms.isupper()):  # Runtimes sort the two cases differently.
            raise Unknown
        result = "." * ("." in seen) + "".join(sorted(once))
    # The onnx package takes each size from the first operand that has its label.
    return tuple(
        Disputed(size) if first == 1 and size != 1 else size
        for label in result
        for size, first in zip(broadcast(*seen[label]), seen[label][0], strict=True)
    )


@shape_rule("GRU LSTM RNN")
def recurrent(
    x: Facts,
    *_: Facts | None,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    **gates: object,
) -> list[Inferred]:
    """Give the hidden state of each step, and the last states."""
    if layout:
        raise Unknown
    steps, batch, _width = of_rank(x, 3)
    state = (2 if direction == "bidirectional" else 1, batch, hidden_size)
    return [(steps, *state), state, state]


@shape_rule("Attention", like(0), like(0), like(2), like(0))
def _attention(
    query: Facts,
    key: Facts,
    value: Facts,
    *_: Facts | None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    **weighting: object,
) -> Inferred:
    require(len(query.dims) == len(value.dims))
    if len(query.dims) != 3:
        return *query.dims[:-1], value.dims[-1]
    width = divide(value.dims[-1], kv_num_heads) * q_num_heads
    return *query.dims[:-1], width if isinstance(width, int) else Disputed(width)
