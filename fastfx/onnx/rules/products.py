"""Rules for matrix products: low-rank adapters, and Gemm where it saves a node."""

from __future__ import annotations

from typing import Any, NamedTuple

from fastfx.onnx.rules import precision
from fastfx.onnx.rules.reading import (
    Op,
    any_of,
    broadcasts_into,
    has_one_use,
    is_float,
    is_half,
    opset_of,
    producer,
    root_call,
    rule,
)
from fastfx.onnx.rules.storage import refuse_second_copy
from fastfx.rewrite import ANY, NoMatch, Value, either

_PRODUCTS = "Gemm", "MatMul"


class Product(NamedTuple):
    """`x @ weight + bias`, where the weight is a matrix that may be stored transposed."""

    value: Value  # of the MatMul or Gemm
    x: Value
    weight: Value
    is_transposed: bool
    bias: Value | None

    @staticmethod
    def of(op: Op, value: Value) -> Product | None:
        """Describe a MatMul, a MatMul with a constant added, or a plain Gemm, that has one use."""
        call = producer(op, value, (*_PRODUCTS, "Add")) if has_one_use(value) else None
        if call is None:
            return None
        if call.op_type == "Add":
            inner, bias = call.inputs[::-1] if call.inputs[0].is_constant else call.inputs
            is_biased = bias.is_constant and producer(op, inner, ("MatMul",))
            product = Product.of(op, inner) if is_biased else None
            return product and product._replace(bias=bias)
        if call.get("transA") or {call.get("alpha"), call.get("beta")} - {None, 1}:
            return None
        x, weight = call.inputs[:2]
        if weight.rank != 2:
            return None
        return Product(value, x, weight, bool(call.get("transB")), call.get("C"))

    def matrix(self, op: Op) -> Any:
        """Emit the weight as MatMul takes it."""
        return op.Transpose(self.weight, perm=[1, 0]) if self.is_transposed else self.weight


def _low_rank(op: Op, base: Any) -> Any:
    down = any_of(op, _PRODUCTS, ANY, _outputs=["down"], **ANY)
    return op.Add(base, any_of(op, _PRODUCTS, down, _outputs=["up"], **ANY))


@rule(_low_rank, exact=False)
def merge_lora(op: Op, base: Value, down: Value, up: Value) -> Any:
    """`x @ w + x @ a @ b` becomes `x @ (w + a @ b)`. `merge_scale` has put the scale into `b`."""
    w, a, b = (Product.of(op, value) for value in (base, down, up))
    if w is None or a is None or b is None or w.x != a.x or (a.bias, b.bias) != (None, None):
        return None
    if not (a.weight.is_constant and b.weight.is_constant and is_float(b.weight)):
        return None
    precision.refuse_quantized(w.weight)
    if not w.weight.is_constant:
        return None
    if is_half(w.weight):
        raise NoMatch(f"{w.weight.dtype} weights would lose most of the update")
    refuse_second_copy(op, w.value, w.weight, a.weight, b.weight)
    product = op.MatMul(w.x, op.Add(w.matrix(op), op.MatMul(a.matrix(op), b.matrix(op))))
    return product if w.bias is None else op.Add(product, w.bias)


def has_gemm(dtype: Any) -> bool:
    """Tell whether every opset and runtime has Gemm for a type."""
    return dtype is not None and dtype.kind == "f"


@rule(lambda op, a, b, c: op.Add(op.MatMul(a, b, _outputs=["product"]), c), exact=False)
def matmul_to_gemm(op: Op, a: Value, b: Value, c: Value, product: Value) -> Any:
    if a.rank != 2 or b.rank != 2 or not has_gemm(a.dtype) or c == product:
        return None
    if not broadcasts_into(c.shape, product.shape):
        return None
    precision.refuse_quantized(a, b, c)
    return op.Gemm(a, b, c)


def _transposed_factor(op: Op, x: Any, other: Any, perm: Any = None) -> Any:
    moved = op.Transpose(x, perm=perm, _outputs=["moved"])
    orders = (moved, other), (other, moved)
    return either(*(any_of(op, _PRODUCTS, *order, **ANY) for order in orders))


@rule(_transposed_factor, exact=False, shared=True)
def transpose_into_gemm(op: Op, x: Value, moved: Value, other: Value, perm: Any) -> Any:
    call = root_call(op)
    if x.rank != 2 or other.rank != 2 or perm not in (None, [1, 0]) or not has_gemm(x.dtype):
        return None
    if call.op_type == "MatMul" and opset_of(op) < 11:  # Gemm needed a bias then.
        return None
    precision.refuse_quantized(x, other)
    inputs, attributes = list(call.inputs), dict(call.schema.attributes)
    position = inputs.index(moved)
    flag = ("transA", "transB")[position]
    inputs[position], attributes[flag] = x, int(not attributes.get(flag))
    return op.Gemm(*inputs, **attributes)


RULES = (merge_lora, matmul_to_gemm, transpose_into_gemm)
