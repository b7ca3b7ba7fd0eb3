# fastfx's own host: the fields behind `Node` and `Graph`, and the order of nodes.

from fastfx.ir.layout cimport GraphState, Host, NodeBase


cdef class OrderedNode(NodeBase):
    cdef long long order  # grows along the graph; the root's is 0
    cdef dict __dict__
    cdef object __weakref__


cdef class GraphBase(GraphState):
    cdef object owner
    cdef OrderedNode root
    cdef Py_ssize_t size
    cdef OrderedNode anchor  # new nodes go before it, or after it
    cdef bint after_anchor
    cdef list listing  # the nodes in order, kept until the next edit; or None

    cdef int place(self, OrderedNode node, OrderedNode successor) except -1
    cdef list listed(self)
    cdef Py_ssize_t position_of(self, OrderedNode node) except -2


cdef Host native_host()
