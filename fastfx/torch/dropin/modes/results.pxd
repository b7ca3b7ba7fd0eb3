cdef object tracked(tracer, tensor)
cdef object track_result(tracer, result, proxy)
cdef str tracking_obstacle(result, proxy)
cdef object track(tracer, result, proxy)
