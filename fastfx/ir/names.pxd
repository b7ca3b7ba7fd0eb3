cimport cython
from cpython.object cimport PyObject


@cython.final
@cython.no_gc
cdef class Stem:
    cdef str text  # a legal identifier
    cdef str base  # `text` without its `_<number>` suffix
    cdef long long number  # the suffix, or -1
    cdef bint ordinary  # False if torch.fx might read the same candidate in another way


cdef Stem parse_name(str candidate)
cdef str snake_case(str name)
cdef str claim_name(Stem stem, set used, dict counts, dict reserved, owner)
cdef void prefetch_slot(set used, PyObject* name) noexcept
cdef str propose_name(Stem stem, set used, dict counts, long long* number)
cdef bint claim_proposal(Stem stem, str name, long long number, set used, dict counts) except -1
