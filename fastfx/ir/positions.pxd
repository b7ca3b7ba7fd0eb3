cimport cython
from cpython.object cimport PyObject

from fastfx.ir.memory cimport prefetch


cdef struct Entry:
    PyObject* key
    Py_ssize_t position


@cython.final
cdef class Positions:
    cdef list items
    cdef Entry* table
    cdef size_t mask

    cdef int reserve(self, Py_ssize_t count) except -1
    cdef int append(self, item) except -1


cdef inline size_t first_slot(unsigned long long address) noexcept:
    """Return the slot at which the search for an address starts.

    Objects of one memory page get neighbouring slots, so that a sweep stays in the cache.
    """
    return (((address >> 12) * 0x9E3779B97F4A7C15ULL) >> 32) + ((address >> 7) & 31)


cdef inline void prefetch_position(Positions positions, PyObject* item) noexcept:
    prefetch(&positions.table[first_slot(<size_t>item) & positions.mask])


cdef inline Entry* entry_for(Entry* table, size_t mask, PyObject* key) noexcept:
    """Return the key's entry, or the empty one where it belongs."""
    cdef unsigned long long address = <size_t>key
    cdef size_t slot = first_slot(address)
    while table[slot & mask].key != key and table[slot & mask].key != NULL:
        slot += ((address * 0x9E3779B97F4A7C15ULL) >> 32) | 1
    return &table[slot & mask]


cdef inline Py_ssize_t position_in(Positions positions, item) noexcept:
    """Return -1 for an object that is not there."""
    cdef Entry* entry = entry_for(positions.table, positions.mask, <PyObject*>item)
    return -1 if entry.key == NULL else entry.position
