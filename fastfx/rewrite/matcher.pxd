cimport cython

from fastfx.rewrite.facts cimport Facts
from fastfx.rewrite.plans cimport Plan, Step

cdef object UNBOUND


cdef class Matcher:
    cdef Facts facts
    cdef Plan plan
    cdef list goals  # what is still to match: a step, then its value, and so on
    cdef int depth  # how many goals have been met
    cdef list bindings  # by place
    cdef list calls, results  # slots
    # The failure that came closest to a match: how close, a format string and its arguments.
    cdef Py_ssize_t miss_score
    cdef str miss_text
    cdef tuple miss_details

    cdef bint search(self, Plan plan, Py_ssize_t root) except -1
    cdef bint accept(self) except -1
    cdef bint miss(self, str text, first=*, second=*, third=*) except -1
    cdef bint solve(self) except -1
    cdef bint next_result(self) except -1
    cdef bint match_result(self, Py_ssize_t slot) except -1
    cdef bint match(self, Step step, value) except -1
    cdef bint bind(self, Step step, value) except -1
    cdef bint match_call(self, Step step, node) except -1
    cdef bint match_arguments(self, Step step, node, schema, tuple args, kwargs) except -1
    cdef bint match_others(self, Step step, node, schema, tuple args, kwargs) except -1
    cdef bint match_all(self, list steps, values) except -1
    cdef int expect(self, Py_ssize_t place, value) except -1
    cdef bint equals(self, value, literal) except -1
