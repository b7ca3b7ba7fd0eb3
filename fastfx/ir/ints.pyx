"""A growable array of machine integers, which typed loops use as columns, stacks and sets."""

cimport cython
from cpython.mem cimport PyMem_Free

from fastfx.ir.memory cimport resized


@cython.final
cdef class Ints:
    def __cinit__(self, Py_ssize_t size=0, Py_ssize_t value=0):
        if size < 0:
            raise ValueError("the size must not be negative")
        self.room = size
        self.grow()
        self.size = size
        self.fill(value)

    def __dealloc__(self):
        PyMem_Free(self.at)

    cdef int grow(self) except -1:
        cdef size_t room = 2 * <size_t>self.room if self.at != NULL else <size_t>self.room + 8
        if room >= <size_t>-1 // sizeof(Py_ssize_t):
            raise MemoryError
        self.at = <Py_ssize_t*>resized(self.at, room * sizeof(Py_ssize_t))
        self.room = room
        return 0

    cdef int fill(self, Py_ssize_t value) noexcept:
        cdef Py_ssize_t i
        for i in range(self.size):
            self.at[i] = value
        return 0
