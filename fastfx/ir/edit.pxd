from fastfx.ir.layout cimport CALL_FUNCTION, UNKNOWN_OP, GraphState, Host, NodeBase, Op, opcode
from fastfx.ir.uses cimport Inputs

cdef int check_target(op, target) except -1
cdef NodeBase init_node(Host host, blank, graph, name, op, target, type_expr)
cdef NodeBase create_node(GraphState state, op, target, args, kwargs, name, type_expr)
cdef NodeBase add_node(GraphState state, op, target, args, kwargs, Inputs inputs, name, type_expr)
cdef NodeBase append_node(
    GraphState state, op, target, args, kwargs, Inputs inputs, name, type_expr
)
cdef int erase_node(GraphState state, NodeBase node) except -1
cdef int unlink(Host host, NodeBase node) except -1

cdef int swap_input(Host host, NodeBase node, old, new) except -1
cdef int replace_input(Host host, NodeBase node, old, new) except -1
cdef list replace_uses(Host host, NodeBase node, new, accept, bint propagate_meta)
cdef int rename(Host host, NodeBase node, name) except -1
cdef int retarget(Host host, NodeBase node, op, target) except -1
cdef list find_nodes(index, op, target)


cdef inline bint fits(op, target) noexcept:
    """Whether `op` is an op, and `target` is the kind of target that it takes."""
    cdef Op code = opcode(op)
    if code == CALL_FUNCTION:
        return callable(target)
    return code != UNKNOWN_OP and isinstance(target, str)
