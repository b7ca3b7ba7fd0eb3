from libc.stdint cimport uintptr_t


cdef class Stamp:
    cdef object storage, shape, strides, dtype, requires_grad
    cdef object digest, version  # None unless they are watched
    cdef uintptr_t address
    cdef Py_ssize_t storage_bytes, span, attribute_count
    cdef bint is_cpu, is_complex, is_conjugate, trusts_version, is_invalid

    cpdef bint matches(self, tensor) except -1
    cdef bint has_layout(self, tensor) except -1
    cdef object checksum(self)
