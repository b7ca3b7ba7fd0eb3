"""Cut a graph into pieces, find what crosses between them, and copy each into its own graph."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.flow cimport Flow, position
from fastfx.ir.layout cimport CALL_MODULE, OUTPUT

from fastfx.errors import GraphError


@cython.final
cdef class Piece:
    """Some of a graph's nodes. The dicts are ordered sets, in the order of first use."""

    cdef readonly str name
    cdef readonly dict inputs
    cdef readonly dict outputs
    cdef list members  # as positions
    cdef dict dependents
    cdef Py_ssize_t dependency_count

    def __cinit__(self, str name not None):
        self.name = name
        self.inputs, self.outputs, self.members, self.dependents = {}, {}, [], {}


@cython.final
cdef class Cut:
    """A graph in which each node belongs to a Piece, or to none and so stays outside."""

    cdef Flow flow
    cdef list owners
    cdef list copies

    def __cinit__(self, Flow flow not None, list owners not None):
        if len(owners) != flow.size:
            raise ValueError("each node needs an owner, or None")
        self.flow, self.owners = flow, owners.copy()
        self.copies = [None] * flow.size

    def connect(self, set unconnected not None, sources_of, companions_of):
        """Fill in the pieces. What the `unconnected` nodes read does not count as used.

        `sources_of(node)` lists the nodes in a node's arguments, and `companions_of(node)` those
        that a piece must be given as well if it is given that one.
        """
        cdef Piece user
        cdef Py_ssize_t index
        for index in range(self.flow.size):
            PyErr_CheckSignals()
            user = self.owners[index]
            if user is not None:
                user.members.append(index)
            elif self.flow.ops[index] != OUTPUT:
                continue
            if not self._reads_across(index) or self.flow.nodes[index] in unconnected:
                continue
            for source in sources_of(self.flow.nodes[index]):
                if self._owner_of(source) is not user:
                    self._supply(source, user)
                    if user is not None:
                        for companion in companions_of(source):
                            self._supply(companion, user)

    cdef bint _reads_across(self, Py_ssize_t index) except -1:
        cdef Py_ssize_t edge
        for edge in range(self.flow.input_start[index], self.flow.input_start[index + 1]):
            if self.owners[self.flow.inputs[edge]] is not self.owners[index]:
                return True
        return False

    cdef Py_ssize_t _find(self, node) except -1:
        cdef Py_ssize_t index = position(self.flow, node)
        if index < 0:
            raise GraphError(f"{node} is not in the graph that is being split")
        return index

    cdef Piece _owner_of(self, node):
        return self.owners[self._find(node)]

    cdef _supply(self, node, Piece user):
        cdef Piece owner = self._owner_of(node)
        if owner is not None:
            owner.outputs[node] = None
        if user is not None:
            user.inputs[node] = None
            if owner is not None and user not in owner.dependents:
                owner.dependents[user] = None
                user.dependency_count += 1

    def copy(self, Piece piece not None, graph, dict given not None, bint keep_names, wanted):
        """Add the piece's nodes to `graph`, where those from outside stand for what is `given`.

        A submodule's path is flattened to one name. Returns what stands for each of `wanted`.
        """
        cdef Py_ssize_t index
        try:
            for node, stand_in in given.items():
                self.copies[self._find(node)] = stand_in
            for index in piece.members:
                PyErr_CheckSignals()
                self.copies[index] = self._copy_node(index, graph, keep_names)
            return tuple([self._copy_of(self._find(node)) for node in wanted])
        finally:
            for index in piece.members + [self._find(node) for node in given]:
                self.copies[index] = None

    cdef object _copy_of(self, Py_ssize_t index):
        if self.copies[index] is None:
            raise GraphError(f"a piece needs {self.flow.nodes[index]} before it has it")
        return self.copies[index]

    cdef object _copy_node(self, Py_ssize_t index, graph, bint keep_name):
        cdef Flow flow = self.flow
        cdef Py_ssize_t edge
        node, target, kwargs = flow.nodes[index], flow.targets[index], flow.kwargs[index]
        for edge in range(flow.input_start[index], flow.input_start[index + 1]):
            self._copy_of(flow.inputs[edge])
        copy = graph.create_node(
            node.op,
            flat_name(target) if flow.ops[index] == CALL_MODULE else target,
            flow.substitute(flow.args[index], self.copies),
            flow.substitute(kwargs, self.copies) if kwargs else None,
            node.name if keep_name else None,
            node.type,
        )
        copy.meta = node.meta.copy()
        return copy


cpdef str flat_name(str path):
    """The name under which a piece holds the submodule at `path`."""
    return path.replace(".", "_")


def dependency_order(pieces):
    """Order connected pieces so that they can run, always taking the last to become ready."""
    cdef Piece piece, dependent
    cdef dict waiting = {each: (<Piece?>each).dependency_count for each in pieces}
    cdef list ready = [piece for piece in waiting if not piece.dependency_count], order = []
    while ready:
        piece = ready.pop()
        order.append(piece)
        for dependent in piece.dependents:
            waiting[dependent] -= 1
            if not waiting[dependent]:
                ready.append(dependent)
    if len(order) < len(waiting):
        stuck = [piece.name for piece in waiting if waiting[piece]]
        raise GraphError(f"these pieces wait for each other: {', '.join(stuck)}")
    return order
