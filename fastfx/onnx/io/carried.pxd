from fastfx.onnx.proto.wire cimport Cursor


cdef class CarriedReader:
    cdef object locate
    cdef set names, calls

    cdef object read(self, Cursor fields, str kind, int depth)


cdef CarriedReader carried_reader(locate)
