"""Comparing results, bit for bit or up to rounding."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from fastfx.errors import FastfxError
from fastfx.torch.dialect.tensors import obstacle, span_bytes

# A difference passes if it is within this many roundings of the output's largest value.
_ROUNDINGS = 1024
_ROUNDINGS_IN_HALF_PRECISION = 8


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def have_same_bits(first: Any, second: Any) -> bool:
    """Compare two results: their structure, and their tensors' dtypes, strides and bits."""
    pairs = zip_longest(leaves(first), leaves(second))
    return all(
        _is_same_tensor(a, b) if isinstance(a, Tensor) else repr(a) == repr(b) for a, b in pairs
    )


def _is_same_tensor(first: Tensor, second: Any) -> bool:
    if not isinstance(second, Tensor) or first.dtype is not second.dtype:
        return False
    if obstacle(first) or obstacle(second):  # It is not stored, and has no plain memory.
        return True
    if (first.shape, first.stride()) != (second.shape, second.stride()):
        return False
    return first.is_set_to(second) or torch.equal(_bytes(first), _bytes(second))


def _bytes(tensor: Tensor) -> Tensor:
    """Return the memory that a tensor spans, which for a broadcast is less than its elements."""
    span = tensor.detach().as_strided([span_bytes(tensor) // tensor.itemsize], [1])
    return span.resolve_conj().resolve_neg().view(torch.uint8)


def rounding_difference(failure: str, got: Any, want: Any) -> float:
    """Return the largest absolute difference, or raise a FastfxError that starts with `failure`."""
    if want is None or isinstance(want, str):
        return 0.0  # Such an output is a literal of the program.
    if type(got) is type(want) is int and got == want:  # It may be too large for a tensor.
        return 0.0
    got, want = _dense(got), _dense(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        kinds = (f"{each.dtype}{list(each.shape)}" for each in (got, want))
        raise FastfxError(f"{failure} is {', not '.join(kinds)}")
    if not want.is_floating_point():
        if not torch.equal(got, want):
            raise FastfxError(f"{failure} differs in {int((got != want).sum()):,} elements")
        return 0.0
    roundings = _ROUNDINGS if want.itemsize > 2 else _ROUNDINGS_IN_HALF_PRECISION
    allowed = roundings * torch.finfo(want.dtype).eps
    got, want = got.double(), want.double()
    finite = want.isfinite()
    if not torch.allclose(got[~finite], want[~finite], equal_nan=True):
        raise FastfxError(f"{failure} differs in its infinities or NaNs")
    if not finite.any():
        return 0.0
    difference = float((got - want)[finite].abs().max())
    if not difference <= allowed * float(want[finite].abs().max()):
        raise FastfxError(f"{failure} differs by up to {difference:.3g}")
    return difference


def _dense(value: Any) -> Tensor:
    tensor = torch.as_tensor(value).detach().to_dense().cpu()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
