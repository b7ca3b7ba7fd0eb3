cdef class Origin:
    cdef readonly object scope, outputs
    cdef readonly bytes name
    cdef public bytes rest
    cdef readonly bint is_new


cdef Origin new_origin(scope, bytes name, bytes rest, outputs)
