cimport cython

from fastfx.rewrite.facts cimport Facts


@cython.final
cdef class Editor:
    cdef Facts facts
    cdef object op
    cdef list results  # the slots of the match at hand
    cdef Py_ssize_t anchor  # the slot before which nodes are added, or -1 outside a replacement
    cdef object insertion, newest
    cdef list added

    cpdef wrap(self, argument, int depth=*)
    cdef object unwrap(self, argument, int depth=*)
    cdef int begin(self, Py_ssize_t anchor) except -1
    cdef int take_in(self) except -1
    cdef list adapt(self, returned)
    cdef int commit(self, set calls, list replacements) except -1
    cdef int undo(self) except -1
    cdef int end(self) except -1
