"""Copying nodes of any kind of graph into a new graph of any kind, under exactly their names."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.edit cimport check_target, create_node
from fastfx.ir.flow cimport Flow, prefetch_step
from fastfx.ir.layout cimport as_node, is_plain_node, lacks_meta
from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.ir.copying cimport copy_of_meta
from fastfx.ir.graph cimport Graph


@cython.final
cdef class Copier:
    """Fills `graph` with some of the nodes of a snapshot, each after its inputs."""

    def __cinit__(self, Flow flow not None, graph):
        self.flow, self.graph, self.copies = flow, graph, [None] * flow.size
        self.state = <Graph>graph if type(graph) is Graph else None

    cdef int take(self, Py_ssize_t i) except -1:
        """Copy node `i`."""
        args = self.flow.substitute(self.flow.args[i], self.copies)
        kwargs = self.flow.kwargs[i]
        kwargs = self.flow.substitute(kwargs, self.copies) if kwargs else None
        return self.add(i, self.flow.nodes[i].op, self.flow.targets[i], args, kwargs)

    cdef int add(self, Py_ssize_t i, op, target, args, kwargs) except -1:
        """Add a node that stands for node `i`, and has its name, type and meta."""
        PyErr_CheckSignals()
        node, host = self.flow.nodes[i], self.flow.host
        name = node.name
        if self.state is None:
            made = self.graph.create_node(op, target, args, kwargs, name, node.type)
        else:
            check_target(op, target)
            made = create_node(self.state, op, target, args, kwargs, name, node.type)
        if made.name != name:  # Export assigns names, such as "input", and refers to them.
            made.name = name
            if self.state is not None:
                self.state.used_names.add(name)
        if host is None or not is_plain_node(host, node) or not lacks_meta(as_node(host, node)):
            made.meta = copy_of_meta(node.meta)
        self.copies[i] = made
        return 0

    cdef object take_all(self):
        """Copy every node, and return the graph."""
        cdef Py_ssize_t i
        cdef bint bulk = begin_bulk()
        try:
            for i in range(self.flow.size):
                prefetch_step(self.flow, i)
                self.take(i)
        finally:
            end_bulk(bulk)
        return self.graph
