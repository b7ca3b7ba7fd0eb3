from fastfx.ir.layout cimport Host

cdef Host torch_host()
cdef bint nodes_are_plain() noexcept
cdef int prepend(anchor, node) except -1
