cdef bint records_whole_stack(object tracer) except -1
cdef object sole_tracer(object proxy_class, object args, object kwargs)
