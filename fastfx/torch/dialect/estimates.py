"""How large a result would be, so that a huge one is not computed only to be declined."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, fx

from fastfx.torch.dialect.effects.operators import REPEATING
from fastfx.torch.dialect.tensors import tensors_in

# Up to this many elements, computing the result costs less than PyTorch's first meta kernel.
_AFFORDABLE = 1 << 24
_NOT_ELEMENTWISE = ("getitem", "matmul")


def estimate(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> int | None:
    """Return the bytes of a call's result if it were dense, or None to find out by calling."""
    name = name.strip("_")
    if name in REPEATING or _is_factory(name):
        return _meta_bytes(name, function, args, kwargs)
    return None if name in _NOT_ELEMENTWISE else _broadcast_bytes(args)


@cache
def _is_factory(name: str) -> bool:
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return any(argument.name == "pin_memory" for schema in schemas for argument in schema.arguments)


def _broadcast_bytes(args: tuple[Any, ...]) -> int | None:
    tensors = [value for value in args if isinstance(value, Tensor)]
    if len(tensors) < 2:
        return None
    axes = zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    return math.prod(map(max, axes)) * max(tensor.itemsize for tensor in tensors)


def _meta_bytes(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> int | None:
    extent = _extent((args, tuple(kwargs.values())))
    if (extent * extent if name in ("eye", "diag", "diag_embed") else extent) <= _AFFORDABLE:
        return None
    args, kwargs = fx.node.map_aggregate((args, kwargs), _without_data)
    if _is_factory(name):
        kwargs = {**kwargs, "device": "meta"}
    try:
        return sum(tensor.nbytes for tensor in tensors_in(function(*args, **kwargs)))
    except Exception:  # The size depends on values, or the real call will fail and say why.
        return None


def _extent(value: Any) -> float:
    """Multiply all that could be a size, which bounds the elements of a result made from them."""
    if isinstance(value, Tensor):
        return max(value.numel(), 1)
    if isinstance(value, tuple | list):
        return math.prod(map(_extent, value))
    return max(abs(value), 1) if isinstance(value, int) else 1


def _without_data(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value
