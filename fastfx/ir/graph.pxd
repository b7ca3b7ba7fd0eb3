from fastfx.ir.native cimport GraphBase


cdef class Graph(GraphBase):
    cdef public object _codegen
    cdef public object _tracer_cls
    cdef public object _tracer_extras
    cdef dict __dict__
    cdef object __weakref__
