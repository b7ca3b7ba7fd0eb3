from fastfx.onnx.proto.wire cimport Cursor


cdef class StoredTensor:
    cdef readonly bytes name
    cdef readonly long long element_type
    cdef readonly tuple dims
    cdef readonly object raw
    cdef readonly bint external
    cdef list rest
    cdef bint unloaded

    cpdef list encode(self, bytes name, bytes reference)
    cdef object typed_values(self, dtype)


cdef StoredTensor read_tensor(Cursor fields, locate)
