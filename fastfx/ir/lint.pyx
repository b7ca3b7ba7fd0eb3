"""Checking that a graph is well formed."""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject

from fastfx.ir.edit cimport check_target
from fastfx.ir.ints cimport Ints, append
from fastfx.ir.layout cimport (
    CALL_FUNCTION, CALL_MODULE, GET_ATTR, ROOT, GraphState, Host, NodeBase, Op, as_node, next_live,
    opcode,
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
    # By position in `seen`:
    cdef list homes  # what picks the node's bucket in the index: its function, or else its op
    cdef Ints name_hashes

    def __cinit__(self, GraphState state):
        self.state, self.homes, self.name_hashes = state, [], Ints()
        self.seen = Positions(len(state.graph.nodes))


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


cdef int check_names(Sweep sweep) except -1:
    """Check that no two nodes have one name.

    Distinct hashes prove the names distinct, without another visit to each name.
    """
    if not has_repeat(sweep.name_hashes):
        return 0
    names = set()
    for node in sweep.seen.items:
        if node.name in names:
            raise GraphError(f"two nodes have the name {node.name}")
        names.add(node.name)
    return 0


cdef bint has_repeat(Ints hashes) except -1:
    cdef Py_ssize_t i, slot, size = 16
    while size < 2 * hashes.size:
        size *= 2
    cdef Ints table = Ints(size, -1)  # no hash is -1
    for i in range(hashes.size):
        slot = hashes.at[i] & (size - 1)
        while table.at[slot] != -1:
            if table.at[slot] == hashes.at[i]:
                return True
            slot = (slot + 1) & (size - 1)
        table.at[slot] = hashes.at[i]
    return False


cdef int check_index(Sweep sweep) except -1:
    """Check that the `find_nodes` index lists every node.

    Reading the index through is faster than looking each node up, and nearly always enough.
    """
    cdef Py_ssize_t cursor, found, count = 0
    cdef PyObject* member
    for (op, function), bucket in sweep.state.index.items():
        home = op if function is None else function
        cursor = 0
        while PyDict_Next(bucket, &cursor, &member, NULL):
            found = position_in(sweep.seen, <object>member)
            count += found >= 0 and sweep.homes[found] is home
    if count != len(sweep.homes):
        for node in sweep.seen.items:
            if not index_has(sweep.state.index, as_node(sweep.state.host, node)):
                raise GraphError(f"{node} is missing from the find_nodes index")
    return 0


cdef int lint(GraphState state, module_type) except -1:
    """Raise at a fault. Each step of a called module's path must be a `module_type`."""
    cdef Host host = state.host
    cdef NodeBase root = host.root_of(state.graph), node = next_live(host, root)
    cdef Op op
    owner = state.current_owner()
    cdef bint owned = bool(owner)
    cdef Sweep sweep = Sweep(state)
    while node is not root:
        op = opcode(node.op)
        if op >= ROOT:
            raise GraphError(f"{node} has the unknown op {node.op!r}")
        if node.graph is not state.graph:
            raise GraphError(f"{node} does not belong to this Graph")
        sweep.current = node
        sweep.homes.append(node.target if op == CALL_FUNCTION else node.op)
        name = node.name
        visit_inputs(host, node, check_input, sweep)
        append(sweep.name_hashes, hash(name))
        sweep.seen.append(node)
        if owned:
            check_target(as_node(host, node).op, node.target)
            if op == GET_ATTR or op == CALL_MODULE:
                check_reference(node, owner, module_type)
        if len(sweep.homes) % 4096 == 0:
            PyErr_CheckSignals()
        node = next_live(host, as_node(host, node))
    check_names(sweep)
    if state.index is not None:
        check_index(sweep)
    return 0
