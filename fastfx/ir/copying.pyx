"""Copying nodes and graphs, without recursion.

`direct` says that nobody has overridden the graph's `create_node` or `node_copy`, so that typed
code may stand in for them.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject

from fastfx.ir.arguments cimport is_scalar, map_nodes, rebuild
from fastfx.ir.edit cimport add_node, append_node, create_node, fits
from fastfx.ir.layout cimport (
    OUTPUT, GraphState, Host, NodeBase, as_node, is_node, is_unmade, lacks_meta, meta_of, next_live,
    opcode,
)
from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.ir.positions cimport Positions, position_in, prefetch_position
from fastfx.ir.uses cimport Inputs, normalize

import copy

from fastfx.ir.layout import Unusual


@cython.final
@cython.internal
cdef class Copies:
    """Maps nodes to their copies, faster than a dict, while nobody else sees the new graph.

    That graph has no hooks or insertion point, so nodes are appended and counted afterwards.
    """

    cdef Positions originals
    cdef list copies
    cdef Py_ssize_t uncounted  # nodes that the graph's size does not include yet

    def __cinit__(self, Py_ssize_t expected):
        self.originals, self.copies = Positions(expected), []

    def __getitem__(self, node):
        return self.copy_of(node)

    cdef object copy_of(self, node):
        cdef Py_ssize_t found = position_in(self.originals, node)
        if found < 0:
            raise KeyError(node)
        return self.copies[found]

    cdef int add(self, node, duplicate) except -1:
        self.originals.append(node)
        self.copies.append(duplicate)
        return 0


cdef object look_up(Host host, copies, leaf):
    if not is_node(host, leaf):
        return leaf
    return (<Copies>copies).copy_of(leaf) if type(copies) is Copies else copies[leaf]


cdef object copy_of_meta(meta):
    return (<dict>meta).copy() if type(meta) is dict else copy.copy(meta)


cdef int copy_meta(NodeBase source, NodeBase node) except -1:
    if lacks_meta(source) and lacks_meta(node):
        return 0
    meta = copy_of_meta(meta_of(source))
    if type(meta) is dict and (type(node.meta) is dict or is_unmade(node.meta)):
        node.meta = meta
    else:
        setattr(node, "meta", meta)
    return 0


cdef inline bint is_valid(NodeBase node) noexcept:
    return (
        type(node.name) is str and fits(node.op, node.target)
        and type(node._args) is tuple and isinstance(node._kwargs, dict)
    )


cdef object copy_node(Host host, graph, node, transform, bint direct):
    """A `transform` of None keeps the inputs."""
    cdef NodeBase source = as_node(host, node)
    args, kwargs = source._args, source._kwargs
    if transform is not None:
        args = map_nodes(host, args, transform)
        kwargs = map_nodes(host, kwargs, transform)
    as_node(host, node)
    op, target, name, type_expr = source.op, source.target, source.name, source.type
    result = None
    if direct and is_valid(source):
        try:
            result = create_node(host.state_of(graph), op, target, args, kwargs, name, type_expr)
        except Unusual:
            pass
    if result is None:
        result = graph.create_node(op, target, args, kwargs, name, type_expr)
    copy_meta(as_node(host, node), as_node(host, result))
    return result


cdef GraphState state_or_none(Host host, graph):
    try:
        return host.state_of(graph)
    except Unusual:
        return None


cdef object look_up_input(Host host, context, leaf):
    if is_scalar(leaf):
        return leaf
    cdef Inputs inputs = <Inputs>context
    return normalize(host, look_up(host, <object>inputs.copies, leaf), inputs, True)


cdef object copy_mapped(Host host, graph, GraphState state, NodeBase node, copies):
    """Copy a node whose inputs are in `copies`. Without a `state`, go through `node_copy`."""
    if state is None or type(node) is not host.node_type or not is_valid(node):
        return graph.node_copy(node, copies.__getitem__)
    cdef Inputs inputs = Inputs.__new__(Inputs)
    inputs.copies = <PyObject*>copies
    cdef NodeBase result
    op, target, name, type_expr = node.op, node.target, node.name, node.type
    args, kwargs = node._args, node._kwargs
    try:
        args = rebuild(host, args, look_up_input, inputs)
        if kwargs is not host.no_kwargs:
            kwargs = rebuild(host, kwargs, look_up_input, inputs)
        if type(copies) is Copies:
            result = append_node(state, op, target, args, kwargs, inputs, name, type_expr)
            (<Copies>copies).uncounted += 1
        else:
            result = add_node(state, op, target, args, kwargs, inputs, name, type_expr)
    except Unusual:
        result = None
    if result is None:
        return graph.node_copy(node, copies.__getitem__)
    copy_meta(as_node(host, node), result)
    return result


cdef NodeBase copy_run(Host host, graph, NodeBase node, NodeBase root, copies, bint direct):
    """Copy the nodes after `node` that `copies` lacks. Stop at an output or the root: return it."""
    cdef GraphState state = state_or_none(host, graph) if direct else None
    cdef Copies private = <Copies>copies if type(copies) is Copies else None
    # Hooks and overrides are users' code, which should find the collector as they set it.
    cdef bint bulk = state is not None and state.current_owner() is None and begin_bulk()
    try:
        while True:
            node = next_live(host, as_node(host, node))
            if node is root:
                break
            if private is None and node in copies:
                continue
            if opcode(as_node(host, node).op) == OUTPUT:
                break
            if private is None:
                copies[node] = copy_mapped(host, graph, state, node, copies)
            else:
                prefetch_position(private.originals, <PyObject*>node)
                private.add(node, copy_mapped(host, graph, state, node, copies))
            PyErr_CheckSignals()
        if private is not None and private.uncounted:
            state.add_to_size(private.uncounted)
            private.uncounted = 0
    finally:
        end_bulk(bulk)
    return as_node(host, node)


cdef object copy_graph(Host host, graph, source, copies, bint direct):
    """Copy up to the output. Return its mapped result and itself, or None if there is none."""
    cdef NodeBase root = host.root_of(source)
    cdef NodeBase end = copy_run(host, graph, root, root, copies, direct)
    return None if end is root else (rebuild(host, end._args[0], look_up, copies), end)


cdef int clone_nodes(Host host, graph, source, copies) except -1:
    """Fill a new graph as `copy.deepcopy` does. `copies`, unless empty, is consulted and filled."""
    cdef bint bulk = begin_bulk()
    try:
        return clone_with(host, graph, source, copies or Copies(len(source.nodes)))
    finally:
        end_bulk(bulk)


cdef int clone_with(Host host, graph, source, copies) except -1:
    cdef NodeBase output, root = host.root_of(source)
    cdef NodeBase end = copy_run(host, graph, root, root, copies, True)
    while end is not root:
        result = rebuild(host, end._args[0], look_up, copies)
        type_expr = as_node(host, end).type
        if host.exact:
            output = as_node(host, graph.output(result, type_expr=type_expr))
        else:  # a subclass's methods may need attributes that are not copied yet
            state = host.state_of(graph)
            output = create_node(state, "output", "output", (result,), None, None, type_expr)
        copy_meta(as_node(host, end), output)
        if host.exact:
            break  # torch.fx drops whatever follows the output
        end = copy_run(host, graph, end, root, copies, True)
    return 0
