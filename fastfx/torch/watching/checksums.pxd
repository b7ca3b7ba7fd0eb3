cdef list checksums(list pieces, Py_ssize_t size)
