cdef bint can_make_output(mode, info, key, bint has_symbols) except -1
cdef object make_output(mode, info, key, tuple args)
