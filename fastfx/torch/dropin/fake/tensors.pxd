cdef bint is_plain_fake(value) except -1
cdef bint can_make_fakes(mode) except -1
cdef object device_of(fake)
cdef object make_fake(mode, meta, device, requires_grad)
cdef object in_kernel(mode, function, tuple args)
cdef object snapshot(fake)
cdef bint tracks_leaks() except -1
