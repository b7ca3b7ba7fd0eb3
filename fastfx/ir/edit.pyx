"""Creating, erasing and rewiring nodes, on either host.

A graph's owning module may keep lists of hooks, which hear of each edit as they do in torch.fx.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.sequence cimport PySequence_Fast_ITEMS

from fastfx.ir.arguments cimport Mapping, rebuild
from fastfx.ir.layout cimport (
    CALL_FUNCTION, ROOT, UNKNOWN_OP, GraphState, Host, NodeBase, as_node, fields_of,
    is_node, is_plain_node, meta_of, opcode,
)
from fastfx.ir.memory cimport prefetch_successors
from fastfx.ir.names cimport Stem, claim_name, claim_proposal, parse_name, propose_name
from fastfx.ir.targets cimport bucket_for, index_add, index_remove, stem_for
from fastfx.ir.uses cimport (
    Inputs, link, make_maps, normalize, relink, set_arguments, user_count, user_list,
)

import warnings

from fastfx.errors import GraphError
from fastfx.ir import layout
from fastfx.ir.layout import Unusual


cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX >= 0x030E0000  /* From 3.14 a tuple caches its hash. */
    #define fastfx_forget_hash(tuple) (((PyTupleObject*)(tuple))->ob_hash = -1)
    #else
    #define fastfx_forget_hash(tuple) ((void)0)
    #endif
    """
    void forget_hash "fastfx_forget_hash"(PyObject* tuple) noexcept
    bint PyObject_GC_IsTracked(PyObject* value)


cdef inline object hooks_in(owner, str kind):
    """Return the owning module's hooks of this kind, or None."""
    return None if owner is None else getattr(owner, kind, None) or None


cdef int check_target(op, target) except -1:
    if fits(op, target):
        return 0
    if opcode(op) == UNKNOWN_OP:
        raise AssertionError(f"{op!r} is not an op: choose from {', '.join(layout.OPS[:-1])}")
    wanted = "a callable" if opcode(op) == CALL_FUNCTION else "a string"
    raise ValueError(f"the target of {op} must be {wanted}, not {target!r}")


cdef inline PyObject** store(PyObject** field, value) noexcept:
    """Give a field, which may be NULL, its own reference to `value`. Return the next field."""
    cdef PyObject* earlier = field[0]
    Py_INCREF(value)
    field[0] = <PyObject*>value
    Py_XDECREF(earlier)
    return field + 1


cdef NodeBase init_node(Host host, blank, graph, name, op, target, type_expr):
    """Make an allocated node whole: without arguments or users, and in a ring of its own."""
    meta = host.unmade if host.lazy else {}
    prefetch_successors(<PyObject*>blank)
    cdef PyObject** field = fields_of(blank)
    field = store(field, blank)  # _prev
    field = store(field, blank)  # _next
    field = store(field, graph)
    field = store(field, name)
    field = store(field, op)
    field = store(field, target)
    field = store(field, type_expr)
    field = store(field, host.unmade)  # _input_nodes
    field = store(field, ())  # _args
    field = store(field, host.no_kwargs)
    field = store(field, host.unmade)  # users
    field = store(field, None)  # _repr_fn
    field = store(field, meta)
    if not host.lazy:
        make_maps(host, <NodeBase>blank)
    return <NodeBase>blank


cdef inline Stem choose_stem(Host host, target, name):
    cdef Stem stem
    if name is None:
        stem = stem_for(target)
    elif isinstance(name, str):
        stem = parse_name(name if type(name) is str else str(name))
    else:
        raise TypeError(f"a node's name must be a string, not {type(name).__name__}")
    if host.exact and (stem is None or not stem.ordinary):
        raise Unusual
    return stem if stem is not None else stem_for(type(target).__name__)


cdef NodeBase create_node(GraphState state, op, target, args, kwargs, name, type_expr):
    """Add a node at the insertion point. The caller has checked the op, and the argument types."""
    cdef Host host = state.host
    cdef Inputs inputs = Inputs.__new__(Inputs)
    args = () if args is None else normalize(host, args, inputs, True)
    kwargs = host.no_kwargs if kwargs is None else normalize(host, kwargs, inputs, True)
    return add_node(state, op, target, args, kwargs, inputs, name, type_expr)


cdef inline NodeBase named_node(GraphState state, op, target, name, type_expr):
    """Make a node with a name of its own. The name's slot is fetched while the node is made."""
    cdef Host host = state.host
    cdef Stem stem = choose_stem(host, target, name)
    cdef long long number = 0
    name = propose_name(stem, state.used_names, state.name_counts, &number)
    cdef NodeBase node = init_node(host, host.allocate(), state.graph, name, op, target, type_expr)
    if not claim_proposal(stem, name, number, state.used_names, state.name_counts):
        node.name = claim_name(stem, state.used_names, state.name_counts, host.reserved_names, None)
    return node


cdef inline dict bucket_in(GraphState state, op, target):
    return None if state.index is None else bucket_for(state.index, op, target, True)


cdef NodeBase append_node(
    GraphState state, op, target, args, kwargs, Inputs inputs, name, type_expr
):
    """Add a node at the end of a graph that nobody else has yet. The caller counts it."""
    cdef dict bucket = bucket_in(state, op, target)
    cdef NodeBase node = named_node(state, op, target, name, type_expr)
    link(state.host, node, args, kwargs, inputs)
    state.append(node)
    if bucket is not None:
        bucket[node] = None
    return node


cdef NodeBase add_node(GraphState state, op, target, args, kwargs, Inputs inputs, name, type_expr):
    """Create a node from arguments that are normalized already."""
    hooks = hooks_in(state.current_owner(), "_create_node_hooks")
    cdef dict bucket = bucket_in(state, op, target)
    cdef NodeBase node = named_node(state, op, target, name, type_expr)
    link(state.host, node, args, kwargs, inputs)
    if hooks is not None:
        announce(state, node, hooks)
    state.insert(node)
    if hooks is None and bucket is not None:
        bucket[node] = None
    elif state.index is not None and not node._erased:
        index_add(state.index, as_node(state.host, node))
    return node


cdef int announce(GraphState state, NodeBase node, hooks) except -1:
    """Run the creation hooks. If one fails, fastfx's own graph forgets the node."""
    try:
        for hook in hooks:
            hook(node)
    except BaseException:
        if not state.host.exact and node._next is node:
            set_arguments(state.host, node, (), state.host.no_kwargs)
        raise
    as_node(state.host, node)
    return 0


cdef int unlink(Host host, NodeBase node) except -1:
    """Take a node out of the ring. It keeps its own links, for iterators that stand on it."""
    cdef NodeBase before = as_node(host, node._prev), after = as_node(host, node._next)
    before._next = after
    after._prev = before
    return 0


cdef object drop_node(Host host, context, leaf):
    return None if is_node(host, leaf) else leaf


cdef int check_erasable(GraphState state, NodeBase node) except -1:
    if user_count(state.host, node):
        users = user_list(state.host, node)
        raise GraphError(f"cannot erase {node}: it is still used by {users[:10]}")
    if node.graph is not state.graph or node._next is node or opcode(node.op) == ROOT:
        raise GraphError(f"cannot erase {node}: it is not a node of this graph")
    return 0


cdef int erase_node(GraphState state, NodeBase node) except -1:
    cdef Host host = state.host
    check_erasable(state, node)
    if node._erased:
        warnings.warn(f"{node} was erased already", stacklevel=1)
        return 0
    hooks = hooks_in(state.current_owner(), "_erase_node_hooks")
    if hooks is not None:
        for hook in hooks:
            hook(node)
        as_node(host, node)
        if not host.exact:
            check_erasable(state, node)
            if node._erased:
                return 0
    if state.index is not None and not index_remove(state.index, node):
        raise KeyError(node)
    unlink(host, as_node(host, node))
    node._erased = True
    state.add_to_size(-1)
    return map_arguments(host, node, drop_node, Inputs.__new__(Inputs))


cdef inline int map_arguments(Host host, NodeBase node, Mapping mapping, Inputs inputs) except -1:
    """Map a node's arguments. `mapping` gives normalized values and adds nodes to `inputs`."""
    earlier, kwargs = node._args, node._kwargs
    args = rebuild(host, earlier, mapping, inputs)
    if kwargs is not host.no_kwargs:
        kwargs = rebuild(host, kwargs, mapping, inputs)
    relink(host, node, args, kwargs, inputs)
    if node._args is args and trade_items(<PyObject*>earlier, <PyObject*>args):
        node._args = earlier
    return 0


cdef inline bint trade_items(PyObject* earlier, PyObject* fresh) noexcept:
    """Swap the items of two tuples, if only the caller has the first, and a node also the second.

    Freeing the fresh one then takes no fetch of its neighbours in the collector's list.
    """
    cdef Py_ssize_t i
    if earlier.ob_refcnt != 1 or fresh.ob_refcnt != 2 or not PyObject_GC_IsTracked(earlier):
        return False
    if type(<object>earlier) is not tuple or type(<object>fresh) is not tuple:
        return False
    cdef PyObject** old = PySequence_Fast_ITEMS(<object>earlier)
    cdef PyObject** new = PySequence_Fast_ITEMS(<object>fresh)
    for i in range(len(<tuple>fresh)):
        old[i], new[i] = new[i], old[i]
    forget_hash(earlier)
    return True


cdef object swap_leaf(Host host, context, leaf):
    cdef Inputs inputs = <Inputs>context
    if <PyObject*>leaf == inputs.old:
        leaf = <object>inputs.new
    return normalize(host, leaf, inputs, not host.exact)


cdef int swap_input(Host host, NodeBase node, old, new) except -1:
    """Put `new` wherever `old` stands in the node's arguments, without running hooks."""
    cdef Inputs inputs = Inputs.__new__(Inputs)
    inputs.old, inputs.new = <PyObject*>old, <PyObject*>new
    return map_arguments(host, node, swap_leaf, inputs)


cdef inline object replace_hooks(Host host, NodeBase node):
    return hooks_in(host.owner_of(node.graph), "_replace_hooks")


cdef int replace_input(Host host, NodeBase node, old, new) except -1:
    for hook in replace_hooks(host, node) or ():
        hook(old=old, new=new.name, user=node)
    return swap_input(host, as_node(host, node), old, new)


cdef list replace_uses(Host host, NodeBase node, new, accept, bint propagate_meta):
    """Make the users that `accept` lets through use `new`, and return them."""
    cdef list changed = []
    hooks = replace_hooks(host, node)
    if propagate_meta:
        if len(new.meta):
            raise AssertionError(f"cannot propagate meta to {new}: it has some of its own")
        new.meta.update(meta_of(as_node(host, node)))
    for user in user_list(host, as_node(host, node)):
        if accept is not None and not accept(user):
            continue
        PyErr_CheckSignals()
        changed.append(user)
        if hooks:
            for hook in hooks:
                hook(old=node, new=new.name, user=user)
        if is_plain_node(host, user):
            swap_input(host, as_node(host, user), node, new)
        else:
            user._replace_input_with(node, new)
    return changed


cdef int rename(Host host, NodeBase node, name) except -1:
    hooks = replace_hooks(host, node)
    if hooks is not None:
        for user in user_list(host, as_node(host, node)):
            for hook in hooks:
                hook(old=node, new=name, user=user)
    as_node(host, node).name = name
    return 0


cdef int retarget(Host host, NodeBase node, op, target) except -1:
    """Set the op and the target, and move the node to its new place in the index."""
    if op is node.op and target is node.target:
        return 0
    cdef GraphState state = host.state_of(node.graph)
    cdef dict bucket
    if state is not None and state.index is not None:
        bucket = bucket_for(state.index, op, target, True)
        if index_remove(state.index, as_node(host, node)):
            bucket[node] = None
    as_node(host, node).op = op
    node.target = target
    return 0


cdef list find_nodes(index, op, target):
    """Return the matching nodes in no particular order."""
    if opcode(op) == CALL_FUNCTION:
        if target is None:
            raise AssertionError("find_nodes needs a target when op is 'call_function'")
        return list(bucket_for(index, op, target, False) or ())
    nodes = list(bucket_for(index, op, None, False) or ())
    return nodes if target is None else [node for node in nodes if node.target == target]
