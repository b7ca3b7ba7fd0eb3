cdef bint has_only_tracing_modes(tracer) except -1
cdef bint counts_calls() except -1
