"""Telling a weight that the graph dequantizes. It is stored small on purpose, and stays so."""

from __future__ import annotations

from typing import Any

from fastfx.analysis.dialect import Effect
from fastfx.analysis.python_effects import words

DEQUANTIZES = Effect(unfoldable="it dequantizes a weight, which is stored small on purpose")

# By name, which is much the same for functions, methods and operators in every framework.
_UNPACKING = words("rshift right_shift bitwise_right_shift")
_ARITHMETIC = words("mul multiply sub subtract")
_WIDENING = _ARITHMETIC | words(
    """to float half bfloat16 double type type_as to_copy convert_element_type astype float16
    float32 float64 div divide truediv true_divide"""
)
_REARRANGING = words(
    """t getattr transpose permute view unsafe_view reshape flatten unflatten squeeze unsqueeze
    expand expand_dims getitem slice select split chunk stack cat concatenate contiguous clone
    detach alias int long and bitwise_and add"""
)
_KEEPING = _REARRANGING | _UNPACKING | _ARITHMETIC
# A shorter vector of bytes is more likely a mask or a table than a flattened matrix.
_PACKED_VECTOR = 1024


def may_be_quantized(weight: Any) -> bool:
    """Tell whether an array or tensor has the shape and type of a quantized or packed matrix."""
    kind = _dtype_name(weight.dtype)
    if kind == "bool" or (weight.ndim < 2 and weight.nbytes < _PACKED_VECTOR):
        return False
    return weight.itemsize == 1 or kind in ("int32", "uint32")


def is_dequantized(source: Any, weight: Any) -> bool:
    """Tell whether the graph widens the weight that a node reads, however it is arranged first."""
    if not may_be_quantized(weight):
        return False
    # Wider integers count once they have been unpacked.
    pending = [(source, weight.itemsize == 1)]
    seen = set(pending)
    while pending:
        node, is_narrow = pending.pop()
        for user in node.users:
            name = str(getattr(user.target, "__name__", user.target)).partition(".")[0].strip("_")
            if is_narrow and name in _WIDENING and not _stays_narrow(name, user):
                return True
            step = (user, is_narrow or name in _UNPACKING)
            if name in _KEEPING and step not in seen:
                seen.add(step)
                pending.append(step)
    return False


def _stays_narrow(name: str, node: Any) -> bool:
    """Tell whether a call widens nothing: arithmetic with a Python integer, or a cast to bool."""
    if name in _ARITHMETIC:
        return any(type(value) is int for value in node.args)
    return "bool" in map(_dtype_name, (*node.args[1:2], node.kwargs.get("dtype")))


def _dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
