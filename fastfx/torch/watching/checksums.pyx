"""Checksums of pieces of memory, computed by the OpenMP threads that PyTorch's kernels use.

Those threads spin between kernels, so threads of our own would only compete with them.
"""

cimport cython
from libc.stdint cimport uintptr_t

import ctypes
import os

import torch
from xxhash import xxh3_128_digest

ctypedef void (*Task)(void*) noexcept nogil
ctypedef void (*RunOnTeam)(Task, void*, unsigned, unsigned) noexcept nogil
ctypedef int (*ThreadNumber)() noexcept nogil

cdef enum:
    # A thread is worth waking for this many bytes. More than a few only wait for the memory.
    BYTES_PER_THREAD = 1 << 19
    MAX_THREADS = 8


cdef uintptr_t address_of(str name) except? 0:
    """Return a function of the libraries that PyTorch is linked to, or 0 if they have none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


cdef RunOnTeam run_on_team = <RunOnTeam>address_of("GOMP_parallel")
cdef ThreadNumber thread_number = <ThreadNumber>address_of("omp_get_thread_num")
cdef bint has_team = run_on_team != NULL and thread_number != NULL


def _forget_team():
    """A forked child would wait for ever for its parent's threads."""
    global has_team
    has_team = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_team)


cdef list checksums(list pieces, Py_ssize_t size):
    """Return the 128-bit XXH3 of each of some buffers, which have `size` bytes in all."""
    cdef Py_ssize_t threads = min(size // BYTES_PER_THREAD, len(pieces), <Py_ssize_t>MAX_THREADS)
    if threads < 2 or not has_team or torch.get_num_threads() < 2:
        return [xxh3_128_digest(piece) for piece in pieces]
    cdef Job job = Job(pieces, threads)
    with nogil:
        # The whole team, since OpenMP ends the threads that a smaller one leaves out.
        run_on_team(take_part, <void*>job, 0, 0)
    if job.error is not None:
        raise job.error
    return job.digests


@cython.final
@cython.internal
cdef class Job:
    """Pieces that threads take in turn. The GIL guards it, and xxhash releases that as it works."""

    cdef list pieces, digests
    cdef Py_ssize_t threads, taken
    cdef object error

    def __cinit__(self, list pieces not None, Py_ssize_t threads):
        self.pieces, self.digests, self.threads = pieces, [None] * len(pieces), threads

    cdef void work(self) noexcept:
        cdef Py_ssize_t index
        try:
            while self.taken < len(self.pieces):
                index = self.taken
                self.taken += 1
                self.digests[index] = xxh3_128_digest(self.pieces[index])
        except BaseException as error:
            self.error = error


cdef void take_part(void* job) noexcept nogil:
    """Work on a job, which the thread that started the team owns until all have returned."""
    if thread_number() < (<Job>job).threads:
        with gil:
            (<Job>job).work()
