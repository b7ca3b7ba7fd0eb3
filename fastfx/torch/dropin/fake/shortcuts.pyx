"""Shortcuts for views that PyTorch never caches, though they only pick another that it does.

`reshape`, for one, returns its input, a view or a copy, by the input's metadata alone. Once such a
call has been answered by cache hits and nothing else, its last hit is repeated in its place.
"""

import torch
from torch._subclasses import fake_tensor as upstream
from torch._subclasses.fake_tensor import FakeTensorMode

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

cdef enum:
    REMEMBERED_SHORTCUTS = 4096

cdef object aten = torch.ops.aten
cdef tuple UNCACHED_VIEWS = (
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.flatten.using_ints,
    aten.contiguous.default,
    aten.to.dtype,
)
cdef object RETURNS_INPUT = upstream._DispatchCacheEntryOutputInfo(
    inplace_idx=0, metadata=None, view_idx=None
)
# By the id of the cache entry that says "bypass", which is held here so that the id stays its own.
cdef dict SHORTCUTS = {}


@cython.final
cdef class Recording:
    """What the fake mode does in one thread while PyTorch computes an uncached view."""

    cdef unsigned long thread
    cdef Py_ssize_t hits
    cdef bint has_missed
    cdef object last_result, last_info


cdef Recording recording = None


cdef tuple shortcut_for(entry):
    """The output to repeat for a bypassed call, and how many hits that stands for. Or None."""
    found = SHORTCUTS.get(id(entry))
    return None if found is None else found[1]


cdef bint can_record(func) except -1:
    return func in UNCACHED_VIEWS and recording is None


cdef record(entry, handler, tuple call, base):
    """Let PyTorch's handler compute a view of `base`, and keep a shortcut if there is one."""
    global recording
    cdef Recording seen = Recording.__new__(Recording)
    seen.thread = <unsigned long>PyThread_get_thread_ident()
    recording = seen
    try:
        result = handler(*call)
    finally:
        recording = None
    if seen.has_missed:
        return result
    if result is base or (result is seen.last_result and describes(seen.last_info, result, base)):
        if len(SHORTCUTS) >= REMEMBERED_SHORTCUTS:
            SHORTCUTS.clear()
        info = RETURNS_INPUT if result is base else seen.last_info
        SHORTCUTS[id(entry)] = (entry, (info, seen.hits))
    return result


cdef bint describes(info, result, base) except -1:
    """Whether a cached output, made from `base`, would be a tensor like `result`."""
    if info is None or info.metadata is None or info.view_idx not in (None, 0):
        return False
    aliases = result.untyped_storage() is base.untyped_storage()
    return (
        aliases == (info.view_idx == 0)
        and upstream.extract_tensor_metadata(result) == info.metadata
    )


cdef inline bint is_recording() noexcept:
    return recording is not None and recording.thread == <unsigned long>PyThread_get_thread_ident()


cdef count_hits(Py_ssize_t hits, result, info):
    """Count cache hits. `info` is the cached output that `result` was made from, or None."""
    if hits:
        FakeTensorMode.cache_hits += hits
    if is_recording():
        recording.hits += hits
        recording.last_result, recording.last_info = result, info


cdef void note_miss() noexcept:
    """Note that PyTorch's own code is about to compute a result."""
    if is_recording():
        recording.has_missed = True
