from libc.stdint cimport uintptr_t


cdef class Stamp:
    cdef object storage, shape, strides, dtype, requires_grad
    cdef list digests  # None unless they are watched, and so is the version
    cdef object version
    cdef uintptr_t address
    cdef Py_ssize_t storage_bytes, span, attribute_count
    cdef bint is_cpu, is_complex, is_conjugate, trusts_version, is_invalid

    cdef bint has_layout(self, tensor) except -1
    cdef list pieces(self)


cpdef bint all_match(list stamps, list tensors) except -1
