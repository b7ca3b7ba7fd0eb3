"""Noticing a write to a tensor, by whatever route it came.

A tensor's version counter misses writes through `.data`, NumPy and other processes. Two things
see them. Comparing the bytes with a copy sees everything, and is fastest for small tensors. A
seal costs nothing per byte, but sees only writers that ask PyTorch for the memory after it is set.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from fastfx.torch.dialect import name_of
from fastfx.torch.watching.guard import Stamp
from fastfx.torch.watching.marks import is_marked, mark, unmark

_SMALL = 64 << 10

_FALSE_ALARMS_ALLOWED = 2
# One reference to the tensor, and two to its storage: the tensor's and the Python object's.
_SOLE_OWNER = (1, 2)

_lock = threading.RLock()
_seals: WeakValueDictionary[int, Seal] = WeakValueDictionary()
_false_alarms: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()


class Watch:
    """The watch on one tensor. It starts before the tensor is read, or any view of it is made.

    Attributes:
        is_sealed: Whether it needs no copy. If it does, the tensor must be on the CPU.
    """

    def __init__(self, tensor: Tensor, stamp: Stamp) -> None:
        self._tensor, self._stamp = tensor, stamp
        self._may_race = len(sys._current_frames()) > 1
        self._seal = _seal(tensor, may_race=self._may_race)
        self.is_sealed = self._seal is not None
        is_compared = not self.is_sealed and tensor.is_cpu
        if is_compared and (self._may_race or tensor.untyped_storage().is_shared()):
            stamp.note_checksum(tensor)  # Only later is it known whether it is worth a copy.

    def keep(self) -> int:
        """Make the stamp notice writes since the start, and return the bytes that this takes."""
        if self._seal is None:
            return self._stamp.copy_contents(self._tensor)
        if not self._may_race and not self._seal.covers(self._tensor):
            # With no other thread, it was a kernel of the fold, which only read.
            self._seal = _renewed(self._tensor)
        self._stamp.rely_on(self._seal)
        return 0


class Seal:
    """The mark on one tensor's storage, which the next writer clears.

    There is one mark for all watchers, so they share one Seal, and whoever sets the mark again
    first breaks the old Seal for the others. A kernel that was already writing when the mark was
    set leaves it there, but raises the tensor's version when it ends.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._is_broken = True
        self._storage = ref(tensor.untyped_storage())
        self._owner = id(tensor)
        self._version = _version_of(tensor)
        self._was_intact = self._was_cleared = False
        self._is_broken = not mark(tensor.untyped_storage())

    def is_intact(self, tensor: Tensor) -> bool:
        """Like `covers`, for a check whose outcome counts towards the false alarms."""
        if self.covers(tensor):
            self._was_intact = True
            return True
        self._was_cleared = True
        return False

    def covers(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        # In this order: a new Seal breaks this one before it sets the mark.
        if storage is not self._storage() or not is_marked(storage) or self._is_broken:
            return False
        return id(tensor) == self._owner and _version_of(tensor) == self._version

    def remove(self) -> None:
        """Leave the storage as it was found."""
        if self._is_broken:
            return
        self._is_broken = True
        if (storage := self._storage()) is not None:
            # Some kernels clear the mark though they only read. Then no seal survives one call.
            alarms = _false_alarms.get(storage, 0) + self._was_cleared
            _false_alarms[storage] = 0 if self._was_intact else alarms
            unmark(storage)

    __del__ = remove


def sparing_marks(target: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Give weight normalization, which asks for a writable address only to read, a copy."""
    if name_of(target) not in ("_weight_norm", "_weight_norm_interface"):
        return function

    def spared(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) and value.is_contiguous() else value

    return lambda *args, **kwargs: function(*map(spared, args), **kwargs)


def _seal(tensor: Tensor, *, may_race: bool) -> Seal | None:
    """Return a seal that sees every write from now on, if there can be one."""
    if tensor.is_cpu and tensor.nbytes <= _SMALL:
        return None
    storage = tensor.untyped_storage()
    with _lock:
        seal = _seals.get(id(storage))
        if seal is not None and seal.covers(tensor):
            return seal
        if not _is_sole_owner(tensor) or not storage.resizable():
            return None
        if may_race and tensor.is_inference():  # It has no version to show a write in progress.
            return None
        if tensor.is_cpu and (
            storage.is_shared() or _false_alarms.get(storage, 0) >= _FALSE_ALARMS_ALLOWED
        ):
            return None
        seal = _renewed(tensor)
        # Another thread may have made an alias, and begun to write, just before the mark.
        return seal if seal.covers(tensor) and _is_sole_owner(tensor) else None


def _renewed(tensor: Tensor) -> Seal:
    key = id(tensor.untyped_storage())
    with _lock:
        if (old := _seals.get(key)) is not None:
            old.remove()
        seal = _seals[key] = Seal(tensor)
        return seal


def _version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _is_sole_owner(tensor: Tensor) -> bool:
    """Any other owner may be a DLPack capsule, whose consumer already has the address."""
    storage = tensor.untyped_storage()
    return (tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)) == _SOLE_OWNER  # type: ignore[attr-defined]
