"""fastfx's own host: the fields behind `Node` and `Graph`, and the order of nodes."""

cimport cython
from cpython.object cimport PyTypeObject

from fastfx.ir.edit cimport init_node
from fastfx.ir.layout cimport (
    GraphState, Host, NodeBase, add_host, as_node, host_of_node, next_live,
)

from fastfx.ir import conventions
from fastfx.ir.immutable import immutable_dict, immutable_list


cdef extern from "Python.h":
    object PyType_GenericAlloc(PyTypeObject* cls, Py_ssize_t items)


cdef enum:
    GAP = 1 << 24  # between the orders of nodes that are added at the end


cdef class OrderedNode(NodeBase):
    pass


cdef class GraphBase(GraphState):
    def __cinit__(self, *args, **kwargs):
        self.host = NATIVE
        self.graph = self
        self.used_names, self.name_counts = set(), {}
        self.root = <OrderedNode>init_node(NATIVE, NATIVE.allocate(), self, "", "root", "", None)
        self.anchor = self.root

    cdef object current_owner(self):
        return self.owner

    cdef int insert(self, NodeBase node) except -1:
        if node._next is not node:
            return 0  # a creation hook has put it somewhere
        successor = self.anchor
        if self.after_anchor or successor._erased:
            successor = <OrderedNode>next_live(self.host, successor)
        self.place(<OrderedNode>node, successor)
        self.size += 1
        return 0

    cdef int append(self, NodeBase node) except -1:
        return self.place(<OrderedNode>node, self.root)

    cdef int add_to_size(self, Py_ssize_t change) except -1:
        self.size += change
        self.listing = None
        return 0

    cdef int place(self, OrderedNode node, OrderedNode successor) except -1:
        """Link a node that is in no ring before `successor`."""
        cdef OrderedNode before = <OrderedNode>as_node(self.host, successor._prev)
        node._prev, node._next = before, successor
        before._next = successor._prev = node
        self.listing = None
        number_after(before, self.root)
        return 0

    cdef list listed(self):
        """List the nodes, and space their orders evenly, which `position_of` relies on."""
        cdef NodeBase node
        cdef list nodes = []
        if self.listing is None:
            node = next_live(self.host, self.root)
            while node is not self.root:
                nodes.append(node)
                (<OrderedNode>node).order = <long long>len(nodes) * GAP
                node = next_live(self.host, node)
            self.listing = nodes
        return self.listing

    cdef Py_ssize_t position_of(self, OrderedNode node) except -2:
        """The index in `listed()` of one of the graph's nodes, or -1 for the root."""
        self.listed()
        return node.order // GAP - 1


cdef int number_after(OrderedNode before, OrderedNode root) except -1:
    """Give the node after `before` an order.

    Where there is no room, spread out the first k nodes that span more than k * k, as in Dietz and
    Sleator's list labelling. That costs O(log n) an insertion, amortized.
    """
    cdef OrderedNode node = <OrderedNode>before._next, end = <OrderedNode>node._next
    cdef long long count = 2, order = before.order
    while end is not root and end.order - order < count * count - 2:
        end = <OrderedNode>end._next
        count += 1
    cdef long long step = GAP if end is root else (end.order - order) // count
    while node is not end:
        order += step
        node.order = order
        node = <OrderedNode>node._next
    return 0


@cython.final
@cython.internal
cdef class NativeHost(Host):
    cdef object allocate(self):
        # Not tp_new, which would give every node a __dict__.
        return PyType_GenericAlloc(<PyTypeObject*>self.node_type, 0)

    cdef GraphState state_of(self, graph):
        return <GraphBase?>graph if graph is not None else None

    cdef object owner_of(self, graph):
        return (<GraphBase?>graph).owner if graph is not None else None

    cdef NodeBase root_of(self, graph):
        return (<GraphBase?>graph).root

    cdef int check_constant(self, value) except -1:
        if host_of_node(value) is not None:
            raise TypeError(f"{value} is a torch.fx node: convert its graph with fastfx.from_fx")
        return 0


cdef Host NATIVE = NativeHost()
NATIVE.node_type, NATIVE.graph_type = OrderedNode, GraphBase  # node.pyx narrows the first
NATIVE.list_type, NATIVE.dict_type = immutable_list, immutable_dict
NATIVE.no_kwargs = immutable_dict()
NATIVE.reserved_names = conventions.RESERVED_NAMES
NATIVE.lazy = True
add_host(NATIVE)


cdef Host native_host():
    return NATIVE
