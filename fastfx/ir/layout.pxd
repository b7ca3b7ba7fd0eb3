# One node layout, two hosts: fastfx's own Node and Graph, and torch.fx's.
#
# `NodeBase` mirrors the start of torch's `_NodeBase` struct, so typed code can treat a torch node
# as one. Never give it a cdef method (that adds a vtable pointer), and get one from an `object`
# only through `as_node`.

cimport cython
from cpython.object cimport PyObject, PyTypeObject

from fastfx.ir.memory cimport prefetch, prefetch_lines


cdef extern from "Python.h":
    bint PyObject_TypeCheck(object value, PyTypeObject* cls)
    # Borrowed, and NULL without an exception if there is no such attribute.
    PyObject* _PyType_Lookup(PyTypeObject* cls, object name)
    PyObject** _PyObject_GetDictPtr(object instance)
    bint PyUnicode_CHECK_INTERNED(object text)


cdef enum Op:
    PLACEHOLDER, GET_ATTR, CALL_FUNCTION, CALL_METHOD, CALL_MODULE, OUTPUT, ROOT, UNKNOWN_OP

cdef enum:
    MAX_DEPTH = 1000  # how deep arguments may nest


# The trashcan keeps the freeing of a long chain of nodes from recursing.
@cython.trashcan(True)
cdef class NodeBase:
    cdef char _erased
    cdef object _prev
    cdef object _next
    cdef object graph
    cdef object name
    cdef object op
    cdef object target
    cdef object type
    cdef object _input_nodes  # see uses.pyx for the compact forms of this field and of `users`
    cdef object _args
    cdef object _kwargs
    cdef object users
    cdef object _repr_fn
    cdef object meta  # `Unmade` until it is first read: see `meta_of`


cdef class Unmade:
    cdef Py_ssize_t size


cdef class GraphState


cdef class Host:
    cdef type node_type
    cdef type graph_type
    cdef type list_type
    cdef type dict_type
    cdef object no_kwargs
    cdef dict reserved_names
    cdef Unmade unmade
    cdef bint lazy  # whether new nodes may keep their maps in compact form
    cdef bint exact  # whether to raise Unusual wherever the result might not be torch's

    cdef object allocate(self)
    cdef GraphState state_of(self, graph)
    cdef object owner_of(self, graph)
    cdef NodeBase root_of(self, graph)
    cdef int check_constant(self, value) except -1


cdef class GraphState:
    cdef Host host
    cdef object graph
    cdef set used_names
    cdef dict name_counts
    cdef object index  # see targets.pyx; None while no index is kept

    cdef object current_owner(self)
    cdef int insert(self, NodeBase node) except -1
    cdef int append(self, NodeBase node) except -1
    cdef int add_to_size(self, Py_ssize_t change) except -1


cdef int add_host(Host host) except -1
cdef Host host_of_graph(graph)
cdef Host host_of_node(value)
cdef Op parse_op(op) noexcept
cdef int refuse_node(Host host, value) except -1


cdef inline PyObject** fields_of(node) noexcept:
    """The object fields of a node, as an array. The node owns what they point to."""
    return <PyObject**>(<char*><PyObject*>node + sizeof(PyObject)) + 1


cdef inline bint is_node(Host host, value) noexcept:
    return PyObject_TypeCheck(value, <PyTypeObject*>host.node_type)


cdef inline bint is_whole(node) noexcept:
    """Tell whether a node is fully built, and has had no field deleted."""
    cdef PyObject** fields = fields_of(node)
    return (
        fields[0] != <PyObject*>None and fields[0] and fields[1] and fields[2] and fields[3]
        and fields[4] and fields[5] and fields[6] and fields[7] and fields[8] and fields[9]
        and fields[10] and fields[11] and fields[12]
    )


cdef inline dict own_attributes(instance):
    """The instance's `__dict__`, or None if it has none so far."""
    cdef PyObject** slot = _PyObject_GetDictPtr(instance)
    return None if slot == NULL or slot[0] == NULL else <dict>slot[0]


cdef inline bint is_plain_node(Host host, value) noexcept:
    """Whether neither a subclass nor an ad-hoc attribute can be overriding a node's methods."""
    return type(value) is host.node_type and not own_attributes(value)


cdef inline NodeBase as_node(Host host, value):
    """Cast, or raise. Cast again after running a user's callback, which may delete a field."""
    if not (is_node(host, value) and is_whole(value)):
        refuse_node(host, value)
    return <NodeBase>value


cdef inline bint is_unmade(field) noexcept:
    return type(field) is Unmade


cdef inline object meta_of(NodeBase node):
    if is_unmade(node.meta):
        meta = {}  # may run the collector, and with it another thread
        if is_unmade(node.meta):
            node.meta = meta
    return node.meta


cdef inline bint lacks_meta(NodeBase node) noexcept:
    return is_unmade(node.meta) or type(node.meta) is dict and not <dict>node.meta


cdef inline bint prefetch_fields(Host host, PyObject* node) noexcept:
    """Ask for what a sweep reads of a node. Return False if it is no plain node."""
    if <PyObject*>node.ob_type != <PyObject*>host.node_type:
        return False
    prefetch_lines(<PyObject*>(<NodeBase>node).name, 2)
    prefetch_lines(<PyObject*>(<NodeBase>node)._args, 2)
    prefetch(<PyObject*>(<NodeBase>node)._kwargs)
    prefetch(<PyObject*>(<NodeBase>node).users)
    prefetch(<PyObject*>(<NodeBase>node).meta)
    return True


cdef inline void prefetch_ahead(Host host, PyObject* node, int link) noexcept:
    """Prefetch a node's fields and its neighbour. `link` is the index of `_prev` or `_next`."""
    if prefetch_fields(host, node):
        prefetch_lines(fields_of(<object>node)[link], 3)


cdef inline NodeBase next_live(Host host, NodeBase node):
    """Step forwards past erased nodes, which keep their links. The root ends the ring."""
    node = as_node(host, node._next)
    while node._erased:
        node = as_node(host, node._next)
    prefetch_ahead(host, <PyObject*>node._next, 1)
    return node


cdef inline NodeBase previous_live(Host host, NodeBase node):
    node = as_node(host, node._prev)
    while node._erased:
        node = as_node(host, node._prev)
    prefetch_ahead(host, <PyObject*>node._prev, 0)
    return node


cdef inline bint is_named(str attribute, str literal) except -1:
    """A quick `==`, since Python interns the names of attributes, and Cython such literals."""
    return attribute is literal or not PyUnicode_CHECK_INTERNED(attribute) and attribute == literal


cdef inline Op opcode(op) noexcept:
    cdef str commonest = "call_function"
    return CALL_FUNCTION if op is commonest else parse_op(op)
