cdef class Origin:
    cdef readonly object scope, outputs
    cdef readonly bytes name, rest


cdef Origin new_origin(scope, bytes name, bytes rest, outputs)
