"""Copies of weights and constants that choose the same kernels as the originals.

PyTorch chooses by strides, by alignment and, even under `no_grad`, by `requires_grad`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from fastfx.torch.dialect.tensors import obstacle, span_bytes, tensors_in

_ALIGNMENT = 64


def as_parameter(value: Any) -> Any:
    """Wrap a constant tensor: torch.fx follows a parameter through later tracing, not a buffer."""
    return nn.Parameter(value, value.requires_grad) if isinstance(value, Tensor) else value


def storages_of(values: Any) -> set[UntypedStorage]:
    """Return the storages of the dense tensors that some values hold."""
    return {tensor.untyped_storage() for tensor in tensors_in(values) if not obstacle(tensor)}


def exact_copies(originals: list[Tensor]) -> dict[int, Any]:
    """Return a `deepcopy` memo of copies that keep strides and shared storage, even parameters'."""
    memo: dict[int, Any] = {}
    storages: dict[UntypedStorage, UntypedStorage] = {}
    for tensor in filter(is_plain, originals):
        storage = tensor.untyped_storage()
        if storage not in storages:
            storages[storage] = _aligned_copy(tensor, 0, storage.nbytes())
        memo[id(tensor)] = _placed(tensor, storages[storage], int(tensor.storage_offset()))
    return memo


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and not obstacle(value)


def cut_out(view: Tensor) -> Tensor:
    """Return a view in a copy of only the memory that it spans."""
    start = int(view.storage_offset()) * view.itemsize if view.numel() else 0
    padding = start % _ALIGNMENT
    storage = _aligned_copy(view, start - padding, start + span_bytes(view))
    return _placed(view, storage, padding // view.itemsize)


def _aligned_copy(tensor: Tensor, start: int, end: int) -> UntypedStorage:
    """Copy some of a tensor's storage, from an aligned offset, to memory that is aligned alike.

    Weights that are mapped from a file lie at odd addresses, and BLAS rounds differently for those.
    """
    part = tensor.untyped_storage()[start:end]
    shift = torch._C._data_address(tensor) % _ALIGNMENT  # type: ignore[attr-defined]
    if not shift or not tensor.is_cpu:
        return part.clone()
    return UntypedStorage(shift + part.nbytes())[shift : shift + part.nbytes()].copy_(part)


def _placed(tensor: Tensor, storage: UntypedStorage, offset: int) -> Tensor:
    """Return a tensor like the given one, in other memory."""
    with torch.inference_mode(False), torch.no_grad():
        placed = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        placed.set_(storage, offset, tensor.shape, tensor.stride())
        placed = placed.conj() if tensor.is_conj() else placed
        placed = placed._neg_view() if tensor.is_neg() else placed
        if type(tensor) is nn.Parameter:
            return nn.Parameter(placed, tensor.requires_grad)
        return placed.detach().requires_grad_(tensor.requires_grad)
