cdef object tracing_mode()
cdef bint can_track(mode) except -1
cdef track(tracer, function, left, right, node)
