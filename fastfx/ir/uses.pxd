cimport cython
from cpython.object cimport PyObject

from fastfx.ir.arguments cimport Visit
from fastfx.ir.layout cimport Host, NodeBase, is_unmade

cdef enum:
    FEW = 8


@cython.final
cdef class Inputs:
    cdef Py_ssize_t count
    cdef PyObject* first[FEW]  # owned
    cdef list rest
    # The rest is borrowed from the function that makes the edit.
    cdef PyObject* user  # the node whose inputs these become
    # For mappings that replace leaves as they collect: one by another, or each by its copy.
    cdef PyObject* old
    cdef PyObject* new
    cdef PyObject* copies

    cdef int add(self, node) except -1


cdef object normalize(Host host, argument, Inputs inputs, bint vet)
cdef int link(Host host, NodeBase node, args, kwargs, Inputs inputs) except -1
cdef int relink(Host host, NodeBase node, args, kwargs, Inputs inputs) except -1
cdef int set_arguments(Host host, NodeBase node, args, kwargs) except -1
cdef int insert_argument(Host host, NodeBase node, Py_ssize_t index, argument) except -1
cdef int visit_inputs(Host host, NodeBase node, Visit visit, context) except -1

cdef list input_list(Host host, NodeBase node)
cdef list user_list(Host host, NodeBase node)
cdef object user_map(Host host, NodeBase node)
cdef int make_maps(Host host, NodeBase node) except -1


cdef inline Py_ssize_t user_count(Host host, NodeBase node) except -1:
    if is_unmade(node.users):
        return 0
    return 1 if type(node.users) is host.node_type else len(node.users)
