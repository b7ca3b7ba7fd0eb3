cimport cython


@cython.final
cdef class Term:
    cdef object expr
    cdef bint is_constant  # has no symbols, so that no replacement changes it
    cdef object as_int  # its value, if it is an integer; otherwise None
    cdef bint is_symbol
    cdef object unbacked  # whether it has unbacked symbols; None until somebody asks
    cdef list results  # for each operation, None or a dict from the right operand to the result

    cdef bint has_unbacked_symbols(self) except -1


cdef Term term_of(expr)
cdef Term term_of_constant(value)
