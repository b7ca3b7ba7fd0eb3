cimport cython

from fastfx.ir.flow cimport Flow
from fastfx.ir.layout cimport GraphState


@cython.final
cdef class Copier:
    cdef Flow flow
    cdef readonly object graph
    cdef GraphState state  # None for a graph that is not fastfx's own
    cdef list copies  # by position: what stands for each node in `graph`

    cdef int take(self, Py_ssize_t i) except -1
    cdef int add(self, Py_ssize_t i, op, target, args, kwargs) except -1
    cdef object take_all(self)
