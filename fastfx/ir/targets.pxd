from fastfx.ir.layout cimport NodeBase
from fastfx.ir.names cimport Stem

cdef int add_stable_type(type cls) except -1
cpdef bint is_stable(target) except -1
cdef str target_word(target)
cdef Stem stem_for(target)

cdef int check_indexable(target) except -1
cdef object bucket_for(index, op, target, bint create)
cdef int index_add(index, NodeBase node) except -1
cdef bint index_remove(index, NodeBase node) except -1
cdef bint index_has(index, NodeBase node) except -1
