"""Noticing a write to a tensor, by whatever route it came.

A tensor's version counter misses writes through `.data`, NumPy and other processes. Two things
see them. Comparing the bytes with a copy sees everything, and is fastest for small tensors. A
seal costs nothing per byte, but sees only writers that ask PyTorch for the memory after it is set.
"""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage, nn

from fastfx.torch.watching.guard import Stamp

_SMALL = 64 << 10

_FALSE_ALARMS_ALLOWED = 2
# One reference to the tensor, and two to its storage: the tensor's and the Python object's.
_SOLE_OWNER = (1, 2)
# Before 2.16, a sealed storage that is resized can never be written again. `Seal` covers
# `storage.resize_`, but not `tensor.resize_`, which is what models do to their buffers.
_SEALS_BUFFERS = torch.__version__ >= "2.16"

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_lock = threading.RLock()
_seals: WeakValueDictionary[int, Seal] = WeakValueDictionary()
_false_alarms: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()


class Seal:
    """PyTorch's copy-on-write mark on one storage, which the next writer clears.

    Nothing is copied, since no clone is kept. There is one mark for all watchers, so they share
    one Seal, and whoever sets the mark again first breaks the old Seal for the others.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._is_broken = True
        torch._lazy_clone(tensor)
        self._storage = ref(tensor.untyped_storage())
        self._is_broken = False
        self._was_intact = self._was_cleared = False
        vars(tensor.untyped_storage())["resize_"] = _Resize(self._storage)

    def is_intact(self, tensor: Tensor) -> bool:
        # In this order: a new Seal breaks this one before it sets the mark.
        if _is_marked(tensor) and not self._is_broken:
            self._was_intact = True
            return True
        self._was_cleared = True
        return False

    def covers(self, tensor: Tensor) -> bool:
        is_same = self._storage() is tensor.untyped_storage()
        return is_same and _is_marked(tensor) and not self._is_broken

    def remove(self) -> None:
        """Leave the storage as it was found."""
        if self._is_broken:
            return
        self._is_broken = True
        if (storage := self._storage()) is not None:
            # Some kernels clear the mark though they only read. Then no seal survives one call.
            alarms = _false_alarms.get(storage, 0) + self._was_cleared
            _false_alarms[storage] = 0 if self._was_intact else alarms
            vars(storage).pop("resize_", None)
            storage.data_ptr()

    __del__ = remove


class _Resize:
    """Stands for a sealed storage's `resize_`, by which weights are offloaded."""

    def __init__(self, storage: ref[UntypedStorage]) -> None:
        self._storage = storage

    def __call__(self, size: int) -> Any:
        storage = self._storage()
        assert storage is not None
        storage.data_ptr()
        return UntypedStorage.resize_(storage, size)


def can_seal(tensor: Tensor) -> bool:
    """Tell whether a seal would see every write. Ask before making views of the tensor."""
    if tensor.is_cpu and (
        tensor.nbytes <= _SMALL or not (_SEALS_BUFFERS or isinstance(tensor, nn.Parameter))
    ):
        return False
    storage = tensor.untyped_storage()
    if (seal := _seals.get(id(storage))) and seal.covers(tensor):
        return True
    # Any other owner may be a DLPack capsule, whose consumer already has the address.
    owners = (tensor._use_count(), torch._C._storage_Use_Count(storage._cdata))  # type: ignore[attr-defined]
    if owners != _SOLE_OWNER or not storage.resizable():
        return False
    return not tensor.is_cpu or (
        not storage.is_shared() and _false_alarms.get(storage, 0) < _FALSE_ALARMS_ALLOWED
    )


def watch_contents(stamp: Stamp, tensor: Tensor, *, sealed: bool) -> int:
    """Make a stamp notice writes, and return the bytes that this takes.

    Raises:
        RuntimeError: The tensor is not on the CPU, and PyTorch cannot seal it.
    """
    if sealed:
        try:
            stamp.rely_on(_seal(tensor))
            return 0
        except RuntimeError:  # Its allocator does not support copy-on-write.
            if not tensor.is_cpu:
                raise
    return stamp.copy_contents(tensor)


def _seal(tensor: Tensor) -> Seal:
    key = id(tensor.untyped_storage())
    with _lock:
        seal = _seals.get(key)
        if seal is not None and seal.covers(tensor):
            return seal
        if seal is not None:
            seal.remove()
        seal = _seals[key] = Seal(tensor)
        return seal
