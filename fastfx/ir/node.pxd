from fastfx.ir.native cimport OrderedNode


cdef class Node(OrderedNode):
    pass
