"""A list of distinct objects that can tell the position of each, by identity."""

cimport cython
from cpython.mem cimport PyMem_Free
from cpython.object cimport PyObject
from libc.string cimport memset

from fastfx.ir.memory cimport resized


@cython.final
cdef class Positions:
    """The table borrows its keys from `items`, and only ever compares their addresses."""

    def __cinit__(self, Py_ssize_t expected=0):
        self.items = []
        self.reserve(expected)

    def __dealloc__(self):
        PyMem_Free(self.table)

    cdef int reserve(self, Py_ssize_t count) except -1:
        """Make room for `count` objects, with the table at most half full."""
        cdef size_t slot, size = 16
        if count > <Py_ssize_t>(<size_t>-1 // (8 * sizeof(Entry))):
            raise MemoryError
        while <Py_ssize_t>(size // 2) <= count:
            size *= 2
        cdef Entry* table = <Entry*>resized(NULL, size * sizeof(Entry))
        memset(table, 0, size * sizeof(Entry))
        if self.table != NULL:
            for slot in range(self.mask + 1):
                if self.table[slot].key != NULL:
                    entry_for(table, size - 1, self.table[slot].key)[0] = self.table[slot]
            PyMem_Free(self.table)
        self.table = table
        self.mask = size - 1
        return 0

    cdef int append(self, item) except -1:
        cdef Py_ssize_t position = len(self.items)
        if <size_t>position * 2 >= self.mask:
            self.reserve(position * 2)
        cdef Entry* entry = entry_for(self.table, self.mask, <PyObject*>item)
        if entry.key != NULL:
            raise ValueError(f"{item!r} is listed twice")
        self.items.append(item)
        entry.key = <PyObject*>item
        entry.position = position
        return 0
