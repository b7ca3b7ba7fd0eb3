"""Keep the blocks of the interpreter's frame stack for reuse.

Since 3.11 CPython keeps frames in blocks of 16 KiB, maps a new block when a call does not fit, and
unmaps it as soon as that call returns. A trace is hundreds of frames deep, so there is always a
loop that pays two system calls and a page fault for every call that it makes.
"""

from cpython.pythread cimport (
    NOWAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)

cdef extern from "Python.h":
    ctypedef struct PyObjectArenaAllocator:
        void* ctx
        void* (*alloc)(void* ctx, size_t size) noexcept nogil
        void (*free)(void* ctx, void* block, size_t size) noexcept nogil

    void PyObject_GetArenaAllocator(PyObjectArenaAllocator* allocator)
    void PyObject_SetArenaAllocator(PyObjectArenaAllocator* allocator)

cdef enum:
    BLOCK_SIZE = 16384
    CAPACITY = 16

cdef PyObjectArenaAllocator underlying
cdef bint hooked = False
cdef bint keeping = False
cdef void* spare[CAPACITY]  # blocks from `underlying`, which this module owns
cdef int count = 0
# A thread that ends frees its blocks without the GIL. Nobody waits: a busy lock means no reuse.
cdef PyThread_type_lock lock = PyThread_allocate_lock()
if lock == NULL:
    raise MemoryError


cdef void* allocate(void* ctx, size_t size) noexcept nogil:
    global count
    cdef void* block = NULL
    if size == BLOCK_SIZE and PyThread_acquire_lock(lock, NOWAIT_LOCK):
        if count:
            count -= 1
            block = spare[count]
        PyThread_release_lock(lock)
    return underlying.alloc(ctx, size) if block == NULL else block


cdef void release(void* ctx, void* block, size_t size) noexcept nogil:
    global count
    if keeping and size == BLOCK_SIZE and PyThread_acquire_lock(lock, NOWAIT_LOCK):
        if count < CAPACITY:
            spare[count], block = block, NULL
            count += 1
        PyThread_release_lock(lock)
    if block != NULL:
        underlying.free(ctx, block, size)


def keep_blocks(bint keep):
    """Start or stop keeping blocks.

    The hook stays, passing everything on, since another may have been put on top of it.
    """
    global hooked, keeping
    cdef PyObjectArenaAllocator hook
    if keep and not hooked:
        PyObject_GetArenaAllocator(&underlying)
        hook.ctx, hook.alloc, hook.free = underlying.ctx, allocate, release
        PyObject_SetArenaAllocator(&hook)
        hooked = True
    keeping = keep
