cimport cython


@cython.final
cdef class OperatorTraits:
    cdef object func
    cdef str name  # as the dispatcher knows it: "aten::add.Tensor"
    cdef str packet_name  # "add"
    cdef bint is_builtin
    cdef bint has_aliases
    cdef bint is_data_dependent
    cdef bint is_inplace_view
    cdef bint has_layout_tag

    cdef bint is_composite(self) except -1


cdef OperatorTraits traits_of(func)
