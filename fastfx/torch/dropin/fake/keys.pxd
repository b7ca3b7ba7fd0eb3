cimport cython


@cython.final
cdef class CacheKey:
    cdef object mode
    cdef list items
    cdef dict symbols  # where in `items` each SymNode is, by its id; None if there is none
    cdef str obstacle  # why the call has no key, or None

    cdef bint add_call(self, func, tuple args, dict kwargs) except -1
    cdef bint add_sequence(self, values, int depth) except -1
    cdef bint add_value(self, value, int depth) except -1
    cdef bint add_tensor(self, fake) except -1
    cdef bint add_size(self, size) except -1
    cdef bint refuse(self, str obstacle) except -1


cdef CacheKey key_of(mode, func, tuple args, dict kwargs)
cdef object current_proxy_mode()
cdef list pre_dispatch_modes()
