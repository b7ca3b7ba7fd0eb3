"""Who uses each node, as a table of positions."""

cimport cython
from cpython cimport array
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.flow cimport Flow, position
from fastfx.ir.layout cimport as_node
from fastfx.ir.uses cimport user_list

import array
from collections import deque

cdef array.array _INTEGERS = array.array("i")


cdef int[::1] integers(Py_ssize_t count, int value):
    """A new array that holds `value` `count` times."""
    cdef int[::1] result = array.clone(_INTEGERS, count, False)
    result[:] = value
    return result


@cython.final
cdef class Users:
    """A snapshot of a graph with the `users` of each node, in their own order.

    That order is a record of how the graph was edited, and cannot be worked out from the inputs.
    Users that are not in the graph are left out.
    """

    def __cinit__(self, graph):
        cdef array.array found = array.array("i")
        cdef int index, user_at
        self.flow = Flow(graph)
        self.nodes = self.flow.nodes.copy()
        self.count = self.flow.size
        self.first = integers(self.count + 1, 0)
        self.closed = self.ordered = True
        for index in range(self.count):
            PyErr_CheckSignals()
            for user in self.read_users(self.nodes[index]):
                user_at = position(self.flow, user)
                self.ordered &= user_at > index
                if user_at < 0:
                    self.closed = False
                else:
                    array.extend_buffer(found, <char*>&user_at, 1)
            self.first[index + 1] = len(found)
        self.user = found

    cdef object read_users(self, node):
        host = self.flow.host
        if host is not None and type(node) is host.node_type:
            return user_list(host, as_node(host, node))
        return node.users

    def position(self, node):
        """The index of `node` in `nodes`, or -1."""
        return position(self.flow, node)

    def of(self, int index):
        """The users of the node at `index`."""
        cdef int edge
        return [
            self.nodes[self.user[edge]] for edge in range(self.first[index], self.first[index + 1])
        ]

    def same_as(self, Users other not None):
        """Whether both have the same nodes and the same edges, in the same order."""
        return (
            self.closed == other.closed
            and self.nodes == other.nodes
            and self.first.base == other.first.base
            and self.user.base == other.user.base
        )

    def mirrors_inputs(self):
        """Whether the users are just those that the inputs imply. Code may edit either alone."""
        cdef Flow flow = self.flow
        if not self.closed or self.user.shape[0] != flow.input_start[self.count]:
            return False
        cdef int[::1] sources = integers(self.user.shape[0], 0), filled = integers(self.count, 0)
        cdef int[::1] read_by = integers(self.count, -1)
        cdef Py_ssize_t node, edge, user, slot
        for node in range(self.count):
            for edge in range(self.first[node], self.first[node + 1]):
                user = self.user[edge]
                slot = flow.input_start[user] + filled[user]
                if slot == flow.input_start[user + 1]:
                    return False
                sources[slot] = node
                filled[user] += 1
        for user in range(self.count):
            for slot in range(flow.input_start[user], flow.input_start[user + 1]):
                read_by[flow.inputs[slot]] = user
            for slot in range(flow.input_start[user], flow.input_start[user + 1]):
                if read_by[sources[slot]] != user:
                    return False
        return True

    def breadth_first(self, const unsigned char[::1] urgent not None):
        """The nodes in the order in which they become ready; `urgent` ones jump the queue.

        Those on or below a cycle never do, and are left out.
        """
        cdef int[::1] waiting = integers(self.count, 0)
        cdef int node, edge, user
        cdef list order = []
        for edge in range(self.user.shape[0]):
            waiting[self.user[edge]] += 1
        ready = deque([node for node in range(self.count) if not waiting[node]])
        while ready:
            PyErr_CheckSignals()
            node = ready.popleft()
            order.append(self.nodes[node])
            for edge in range(self.first[node], self.first[node + 1]):
                user = self.user[edge]
                waiting[user] -= 1
                if not waiting[user]:
                    (ready.appendleft if urgent[user] else ready.append)(user)
        return order
