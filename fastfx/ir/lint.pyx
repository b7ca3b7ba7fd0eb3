"""Checking that a graph is well formed."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.edit cimport check_target
from fastfx.ir.layout cimport (
    CALL_MODULE, GET_ATTR, ROOT, GraphState, Host, NodeBase, Op, as_node, next_live, opcode,
)
from fastfx.ir.positions cimport Positions, position_in
from fastfx.ir.targets cimport index_has
from fastfx.ir.uses cimport visit_inputs

from fastfx.errors import GraphError


@cython.final
@cython.internal
cdef class Sweep:
    cdef GraphState state
    cdef Positions seen
    cdef NodeBase current


cdef int check_input(Host host, context, source) except -1:
    cdef Sweep sweep = <Sweep>context
    if position_in(sweep.seen, source) >= 0:
        return 0
    cdef NodeBase node = as_node(host, source)
    if node.graph is not sweep.state.graph:
        fault = "which does not belong to this Graph"
    elif node._erased:
        fault = "which was erased"
    else:
        fault = "before it has been defined: the graph is not in topological order"
    raise GraphError(f"{sweep.current} uses {node}, {fault}")


cdef int check_reference(NodeBase node, owner, module_type) except -1:
    """The owning module must have what a `get_attr` or `call_module` node names."""
    cdef bint is_call = opcode(node.op) == CALL_MODULE
    target = node.target
    for step in target.split("."):
        owner = getattr(owner, step, None)
        if owner is None:
            raise GraphError(f"{node} refers to {target}, a nonexistent attribute of its module")
        if is_call and not isinstance(owner, module_type):
            raise GraphError(f"{node} calls {target}, but {step} is not a module")
    return 0


cdef int lint(GraphState state, module_type) except -1:
    """Raise at the first fault. Each step of a called module's path must be a `module_type`."""
    cdef Host host = state.host
    cdef NodeBase root = host.root_of(state.graph), node = next_live(host, root)
    cdef set names = set()
    cdef Py_ssize_t count = 0
    cdef Op op
    cdef bint owned = bool(state.owner)
    cdef Sweep sweep = Sweep.__new__(Sweep)
    sweep.state = state
    sweep.seen = Positions(len(state.graph.nodes))

    while node is not root:
        op = opcode(node.op)
        if op >= ROOT:
            raise GraphError(f"{node} has the unknown op {node.op!r}")
        if node.graph is not state.graph:
            raise GraphError(f"{node} does not belong to this Graph")
        sweep.current = node
        visit_inputs(host, node, check_input, sweep)
        sweep.seen.append(node)
        name = node.name
        names.add(name)
        count += 1
        if len(names) != count:
            raise GraphError(f"two nodes have the name {name}")
        if state.index is not None and not index_has(state.index, as_node(host, node)):
            raise GraphError(f"{node} is missing from the find_nodes index")
        if owned:
            check_target(as_node(host, node).op, node.target)
            if op == GET_ATTR or op == CALL_MODULE:
                check_reference(node, state.owner, module_type)
        if count % 4096 == 0:
            PyErr_CheckSignals()
        node = next_live(host, as_node(host, node))
    return 0
