from fastfx.onnx.wire cimport Cursor


cdef class Tensor:
    cdef readonly bytes name
    cdef readonly long long element_type
    cdef readonly tuple dims
    cdef readonly object raw
    cdef readonly bint external
    cdef list rest
    cdef bint unloaded

    cpdef list encode(self, bytes name, bytes reference)
    cdef object typed_values(self, dtype)


cdef Tensor read_tensor(Cursor fields, locate)
