"""A mark on a storage, which PyTorch clears when anything asks for a writable address.

A storage has room for one hook, which PyTorch calls and drops at that moment. Its own use is
copy-on-write, whose hook frees memory twice if two threads reach it together. The mark is a hook
that does nothing. PyTorch has no Python API to set one, so it is written into `c10::StorageImpl`,
after a trial with copy-on-write has shown where it goes.
"""

from libc.stdint cimport uintptr_t

import torch
from torch import UntypedStorage

ctypedef void (*Hook)(void* storage) noexcept nogil


cdef struct Fields:  # The start of a StorageImpl.
    void* header_and_data[7]
    unsigned char flags[8]
    Hook hook


cdef void do_nothing(void* storage) noexcept nogil:
    pass


cdef Fields* fields_of(storage) except NULL:
    """The pointer is borrowed from `storage`."""
    if type(storage) is not UntypedStorage:
        raise TypeError(f"expected an UntypedStorage, not {type(storage).__name__}")
    return <Fields*><uintptr_t>storage._cdata


cdef Py_ssize_t find_flag() except -2:
    """Return the flag that makes PyTorch look for a hook, or -1 if the layout is unknown."""
    tensor = torch.ones(1, device="cpu")
    storage = tensor.untyped_storage()
    cdef Fields before = fields_of(storage)[0]
    torch._lazy_clone(tensor)
    cdef Fields marked = fields_of(storage)[0]
    storage.data_ptr()
    cdef Fields after = fields_of(storage)[0]
    if before.hook != NULL or marked.hook == NULL or after.hook != NULL:
        return -1
    changed = [at for at in range(8) if before.flags[at] != marked.flags[at]]
    if len(changed) != 1:
        return -1
    at = changed[0]
    return at if (before.flags[at], marked.flags[at], after.flags[at]) == (0, 1, 0) else -1


cdef Py_ssize_t FLAG = -1
with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
    FLAG = find_flag()


def mark(storage):
    """Mark a storage and return True, unless it has another hook or an unknown layout."""
    cdef Fields* fields = fields_of(storage)
    if FLAG < 0 or (fields.hook != NULL and fields.hook != do_nothing):
        return False
    fields.hook = do_nothing
    fields.flags[FLAG] = 1
    return True


def is_marked(storage):
    """A thread that cleared an earlier mark may have taken either half of this one with it."""
    cdef Fields* fields = fields_of(storage)
    return FLAG >= 0 and fields.hook == do_nothing and fields.flags[FLAG] != 0


def unmark(storage):
    """Remove the hook. The flag serves other checks too, and does no harm while it is set."""
    cdef Fields* fields = fields_of(storage)
    if FLAG >= 0 and fields.hook == do_nothing:
        fields.hook = NULL
