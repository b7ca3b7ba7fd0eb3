"""A snapshot of a graph as flat arrays, which is how passes read any kind of graph."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Free
from cpython.object cimport PyObject

from fastfx.ir.arguments cimport check_depth, is_scalar
from fastfx.ir.layout cimport (
    Host, NodeBase, Op, as_node, host_of_graph, next_live, opcode,
)
from fastfx.ir.memory cimport prefetch, prefetch_lines, resized
from fastfx.ir.positions cimport Positions, prefetch_position
from fastfx.ir.uses cimport visit_inputs

from fastfx.errors import GraphError
from fastfx.ir import conventions


cdef extern from "Python.h":
    ctypedef struct PyDictObject:
        void* ma_keys


cdef int note_input(Host host, flow, source) except -1:
    return (<Flow>flow).add_input(source)


@cython.final
cdef class Flow:
    """The nodes of a graph and their inputs, by position. Later edits do not reach it.

    The graph need not be sorted, but a node that uses an erased or foreign node is an error.
    """

    def __cinit__(self, graph):
        self.graph = graph
        conventions.current()  # registers torch's host, if torch is imported
        self.host = host_of_graph(graph)
        self.list_nodes()
        self.targets, self.args, self.kwargs = [], [], []
        self.is_sorted = True
        self.ops = <Op*>resized(NULL, self.size * sizeof(Op))
        self.input_start = <Py_ssize_t*>resized(NULL, (self.size + 1) * sizeof(Py_ssize_t))
        self.last_user = <Py_ssize_t*>resized(NULL, self.size * sizeof(Py_ssize_t))
        self.edge_room = 2 * self.size
        self.inputs = <Py_ssize_t*>resized(NULL, self.edge_room * sizeof(Py_ssize_t))

        cdef Py_ssize_t i
        for i in range(self.size):
            self.last_user[i] = -1
        for i in range(self.size):
            prefetch_step(self, i)
            self.prefetch_inputs(i)
            self.reader = i
            self.input_start[i] = self.edge_count
            self.read_node(self.nodes[i])
            if i % 4096 == 0:
                PyErr_CheckSignals()
        self.input_start[self.size] = self.edge_count

    def __dealloc__(self):
        PyMem_Free(self.ops)
        PyMem_Free(self.input_start)
        PyMem_Free(self.inputs)
        PyMem_Free(self.last_user)

    cdef int list_nodes(self) except -1:
        cdef NodeBase root, node
        nodes = self.graph.nodes
        self.positions = Positions(len(nodes))
        if self.host is None:
            for public in nodes:
                self.positions.append(public)
        else:
            root = self.host.root_of(self.graph)
            node = next_live(self.host, root)
            while node is not root:
                # Nodes mostly lie in order, so guess at one that is a page or two on.
                prefetch_position(self.positions, <PyObject*>(<char*><PyObject*>node + 4096))
                self.positions.append(node)
                node = next_live(self.host, node)
        self.nodes = self.positions.items
        self.size = len(self.nodes)
        return 0

    cdef void prefetch_inputs(self, Py_ssize_t i) noexcept:
        """Prefetch the inputs of coming nodes. A dict takes two fetches."""
        cdef PyObject* inputs
        if self.host is None or i + 4 >= self.size:
            return
        prefetch(<PyObject*>(<NodeBase>PyList_GET_ITEM(self.nodes, i + 4))._input_nodes)
        inputs = <PyObject*>(<NodeBase>PyList_GET_ITEM(self.nodes, i + 2))._input_nodes
        if inputs != NULL and type(<object>inputs) is dict:
            prefetch_lines((<PyDictObject*>inputs).ma_keys, 2)

    cdef int read_node(self, node) except -1:
        cdef NodeBase typed
        if self.host is not None and type(node) is self.host.node_type:
            typed = as_node(self.host, node)
            op, target, args, kwargs = typed.op, typed.target, typed._args, typed._kwargs
            visit_inputs(self.host, typed, note_input, self)
            if type(kwargs) is self.host.dict_type and not kwargs:
                kwargs = self.host.no_kwargs  # one that later sweeps find in the cache
        else:
            op, target, args, kwargs = node.op, node.target, node.args, node.kwargs
            for source in node.all_input_nodes:
                self.add_input(source)
        if not (isinstance(args, (tuple, list)) and isinstance(kwargs, dict)):
            raise GraphError(f"{node} must have a tuple as its args and a dict as its kwargs")
        self.ops[self.reader] = opcode(op)
        self.targets.append(target)
        self.args.append(args if type(args) is tuple else tuple(args))
        self.kwargs.append(kwargs)
        return 0

    cdef int add_input(self, source) except -1:
        cdef Py_ssize_t found = position(self, source)
        if found < 0:
            raise GraphError(
                f"{self.nodes[self.reader]} uses {source}, "
                "which was erased or belongs to another graph"
            )
        if self.last_user[found] == self.reader:
            return 0
        self.last_user[found] = self.reader
        self.is_sorted &= found < self.reader
        if self.edge_count == self.edge_room:
            self.edge_room *= 2
            self.inputs = <Py_ssize_t*>resized(self.inputs, self.edge_room * sizeof(Py_ssize_t))
        self.inputs[self.edge_count] = found
        self.edge_count += 1
        return 0

    cdef object substitute(self, argument, list values):
        """Copy `argument` with `values[position]` for each node, in plain lists and dicts."""
        return self.substitute_at(argument, values, 0)

    cdef object substitute_at(self, argument, list values, int depth):
        if is_scalar(argument):
            return argument
        cdef Py_ssize_t found = position(self, argument)
        if found >= 0:
            return values[found]
        check_depth(depth)
        depth += 1
        if isinstance(argument, dict):
            return {key: self.substitute_at(item, values, depth) for key, item in argument.items()}
        if type(argument) is slice:
            bounds = (argument.start, argument.stop, argument.step)
            return slice(*self.substitute_at(bounds, values, depth))
        if not isinstance(argument, (tuple, list)):
            return argument
        cdef list items = [self.substitute_at(item, values, depth) for item in argument]
        if isinstance(argument, list):
            return items
        if type(argument) is not tuple and hasattr(argument, "_fields"):
            return type(argument)(*items)
        return tuple(items)
