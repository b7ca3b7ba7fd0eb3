cimport cython
from cpython.list cimport PyList_GET_ITEM

from fastfx.ir.layout cimport Host, Op, prefetch_fields
from fastfx.ir.memory cimport prefetch_lines
from fastfx.ir.positions cimport Positions, position_in, prefetch_position


@cython.final
cdef class Flow:
    cdef readonly object graph
    cdef readonly Py_ssize_t size
    # By position. Read them, and never change them.
    cdef list nodes
    cdef list targets
    cdef list args
    cdef list kwargs
    cdef Op* ops
    # The distinct inputs of node i, in the order of `all_input_nodes`, are the positions
    # inputs[input_start[i]:input_start[i + 1]].
    cdef Py_ssize_t* input_start
    cdef Py_ssize_t* inputs
    cdef readonly bint is_sorted  # whether every input comes before its user

    cdef Host host  # None if the nodes are read through their public attributes
    cdef Positions positions
    cdef Py_ssize_t edge_count, edge_room, reader
    cdef Py_ssize_t* last_user  # by position; -1 for a node that nothing in the graph uses

    cdef int list_nodes(self) except -1
    cdef void prefetch_inputs(self, Py_ssize_t i) noexcept
    cdef int read_node(self, node) except -1
    cdef int add_input(self, source) except -1
    cdef object substitute(self, argument, list values)
    cdef object substitute_at(self, argument, list values, int depth)


cdef inline Py_ssize_t position(Flow flow, value) noexcept:
    """Return -1 for anything but a node of the snapshot."""
    return position_in(flow.positions, value)


cdef inline void prefetch_step(Flow flow, Py_ssize_t i) noexcept:
    """Prefetch the nodes that a sweep at node `i` will read next."""
    if flow.host is not None and i + 8 < flow.size:
        prefetch_lines(PyList_GET_ITEM(flow.nodes, i + 8), 3)
        prefetch_position(flow.positions, PyList_GET_ITEM(flow.nodes, i + 8))
        prefetch_fields(flow.host, PyList_GET_ITEM(flow.nodes, i + 4))


cdef inline void prefetch_arguments(Flow flow, Py_ssize_t i) noexcept:
    """Prefetch the arguments that a sweep at node `i` will read next."""
    if i + 8 < flow.size:
        prefetch_lines(PyList_GET_ITEM(flow.args, i + 8), 2)
        prefetch_position(flow.positions, PyList_GET_ITEM(flow.nodes, i + 8))
