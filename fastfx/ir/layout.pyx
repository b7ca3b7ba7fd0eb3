"""The node struct that both hosts share, and the interface to what differs between them."""

cimport cython
from cpython.unicode cimport PyUnicode_Compare

from fastfx.errors import GraphError

OPS = (
    "placeholder", "get_attr", "call_function", "call_method", "call_module", "output", "root"
)
FIELDS = (
    "_prev", "_next", "graph", "name", "op", "target", "type",
    "_input_nodes", "_args", "_kwargs", "users", "_repr_fn", "meta",
)

cdef tuple ops = OPS
cdef list hosts = []


class Unusual(Exception):
    """An exact host met something that only PyTorch's own code should handle.

    It is raised before anything has changed, so that the caller can hand the whole call over.
    """


cdef class NodeBase:
    """The fields of a node."""


@cython.final
cdef class Unmade:
    """Stands in a node for a map that nobody has asked for yet.

    Its one field is zero and lies where a dict keeps its size, so C code that takes it for a
    dict reads it as empty.
    """


cdef class Host:
    """The classes of one kind of graph, and the way to its fields."""

    def __cinit__(self):
        self.unmade = Unmade()

    cdef object allocate(self):
        """Return a node whose fields are all NULL."""
        raise NotImplementedError

    cdef GraphState state_of(self, graph):
        """Return the state of `graph`, or None where a node has no graph."""
        raise NotImplementedError

    cdef object owner_of(self, graph):
        """Return a graph's owning module, without making its state."""
        raise NotImplementedError

    cdef NodeBase root_of(self, graph):
        raise NotImplementedError

    cdef int check_constant(self, value) except -1:
        """Vet an argument of a new node that is no node, container or Python scalar."""
        raise NotImplementedError


cdef class GraphState:
    """What an edit needs of a graph."""

    cdef object current_owner(self):
        raise NotImplementedError

    cdef int insert(self, NodeBase node) except -1:
        """Link a new node in at the insertion point, and count it."""
        raise NotImplementedError

    cdef int append(self, NodeBase node) except -1:
        """Link a new node in at the end. The caller counts it."""
        raise NotImplementedError

    cdef int add_to_size(self, Py_ssize_t change) except -1:
        raise NotImplementedError


cdef int add_host(Host host) except -1:
    hosts.append(host)
    return 0


cdef Host host_of_graph(graph):
    """Return None for a graph whose nodes have no known layout."""
    cdef Host host
    for host in hosts:
        if PyObject_TypeCheck(graph, <PyTypeObject*>host.graph_type):
            return host
    return None


cdef Host host_of_node(value):
    cdef Host host
    for host in hosts:
        if is_node(host, value):
            return host
    return None


cdef Op parse_op(op) noexcept:
    cdef int i
    for i in range(len(ops)):
        if op is ops[i]:
            return <Op>i
    if isinstance(op, str):
        for i in range(len(ops)):
            if PyUnicode_Compare(op, ops[i]) == 0:
                return <Op>i
    return UNKNOWN_OP


cdef int refuse_node(Host host, value) except -1:
    if is_node(host, value):
        raise GraphError("a node is half built, or one of its fields was deleted")
    cls = type(value)
    raise TypeError(f"expected a Node of this kind of graph, not {cls.__module__}.{cls.__name__}")
