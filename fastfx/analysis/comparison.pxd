cimport cython

from fastfx.ir.flow cimport Flow
from fastfx.ir.ints cimport Ints


@cython.final
cdef class Numbers:
    cdef Flow flow
    cdef Ints of  # by position


cdef size_t hash_arguments(Numbers numbers, Py_ssize_t i, size_t seed) except? 0
cdef bint same_arguments(Numbers ours, Py_ssize_t i, Numbers theirs, Py_ssize_t j) except -1
