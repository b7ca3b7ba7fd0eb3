"""Telling which tensors may share memory."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, UntypedStorage, nn

_UNKNOWN = "memory that has no address here, or may have several"

# Unlike `data_ptr`, this does not count as a write.
_data_address = torch._C._data_address  # type: ignore[attr-defined]


class MemoryMap:
    """Names the memory of tensors, so that any two that may overlap have a key in common.

    Storages made from arrays, files or buffers can overlap without starting at the same address.
    The tensors must stay alive while their keys are compared.
    """

    def __init__(self) -> None:
        # Disjoint ranges of addresses, in order, and the start of each storage in each.
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._keys: list[frozenset[int]] = []

    def keys(self, tensor: Tensor) -> tuple[Hashable, ...]:
        if not torch._C._has_storage(tensor) or _is_wrapper(tensor):
            return (id(tensor), _UNKNOWN)
        storage = _storage_of(tensor)
        if not (start := _data_address(tensor)):
            return (id(storage),)
        keys = self._add(start, start + max(storage.nbytes(), 1))
        # Shared memory may be mapped twice.
        return (*keys, _UNKNOWN) if tensor.is_cpu and storage.is_shared() else tuple(keys)

    def _add(self, start: int, end: int) -> frozenset[int]:
        """Merge a range with those that it overlaps, and return the keys of them all."""
        met = slice(bisect_right(self._ends, start), bisect_left(self._starts, end))
        keys = frozenset([start]).union(*self._keys[met])
        self._starts[met] = [min([start, *self._starts[met]])]
        self._ends[met] = [max([end, *self._ends[met]])]
        self._keys[met] = [keys]
        return keys


def overlap(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    """Tell whether any tensor of one lot may share memory with any of the other."""
    memory = MemoryMap()
    keys = {key for tensor in first for key in memory.keys(tensor)}
    return any(not keys.isdisjoint(memory.keys(tensor)) for tensor in second)


def _storage_of(tensor: Tensor) -> UntypedStorage:
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return tensor.untyped_storage()
    with torch._C.DisableTorchFunctionSubclass():  # An uninitialized parameter refuses to say.
        return tensor.untyped_storage()


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
