"""The minimum cut by which AOTAutograd chooses the values to save for the backward pass.

Before torch 2.15 it asks networkx, whose push-relabel runs on nested dicts. Of all minimum cuts
that returns the one nearest to the sink, which is unique, so any maximum flow gives the same one.
"""

import array
import math

cimport cython
from cpython cimport array


@cython.final
cdef class Network:
    """A residual network, for Dinic's algorithm. Arcs `2 * i` and `2 * i + 1` are opposites."""

    cdef Py_ssize_t size, arcs
    cdef list buffers  # owns the memory below
    cdef long long* first  # by vertex: its first arc, or -1
    cdef long long* untried  # by vertex: its first arc that may still lead to the sink
    cdef long long* distance  # by vertex: from the sink, or -1
    cdef long long* scratch  # a queue of vertices, or a path of arcs
    cdef long long* following  # by arc: the next from the same vertex, or -1
    cdef long long* head
    cdef long long* room

    def __cinit__(self, Py_ssize_t vertices, Py_ssize_t edges):
        self.size, self.buffers = vertices, []
        self.first, self.untried = self.column(vertices), self.column(vertices)
        self.distance, self.scratch = self.column(vertices), self.column(vertices)
        self.following, self.head = self.column(2 * edges), self.column(2 * edges)
        self.room = self.column(2 * edges)

    cdef long long* column(self, Py_ssize_t length) except NULL:
        cdef array.array buffer = array.array("q", [-1]) * (length + 1)
        self.buffers.append(buffer)
        return buffer.data.as_longlongs

    cdef void add_arc(self, long long tail, long long head, long long room) noexcept:
        self.head[self.arcs], self.room[self.arcs] = head, room
        self.following[self.arcs] = self.first[tail]
        self.first[tail] = self.arcs
        self.arcs += 1

    cdef void measure(self, long long sink) noexcept:
        """Find each vertex's distance to the sink, over arcs that have room."""
        cdef long long vertex, arc, neighbour, done = 0, queued = 1
        for vertex in range(self.size):
            self.distance[vertex], self.untried[vertex] = -1, self.first[vertex]
        self.scratch[0], self.distance[sink] = sink, 0
        while done < queued:
            vertex = self.scratch[done]
            done += 1
            arc = self.first[vertex]
            while arc >= 0:
                neighbour = self.head[arc]
                if self.room[arc ^ 1] and self.distance[neighbour] < 0:
                    self.distance[neighbour] = self.distance[vertex] + 1
                    self.scratch[queued] = neighbour
                    queued += 1
                arc = self.following[arc]

    cdef long long augment(self, long long source) noexcept:
        """Fill one shortest path, and return the flow added: 0 if there is none left."""
        cdef long long arc, step, flow, vertex = source, length = 0
        while self.distance[vertex]:
            arc = self.untried[vertex]
            if arc < 0:
                if length == 0:
                    return 0
                length -= 1
                vertex = self.head[self.scratch[length] ^ 1]
                self.untried[vertex] = self.following[self.untried[vertex]]
            elif self.room[arc] and self.distance[self.head[arc]] == self.distance[vertex] - 1:
                self.scratch[length], vertex = arc, self.head[arc]
                length += 1
            else:
                self.untried[vertex] = self.following[arc]
        flow = self.room[self.scratch[0]]
        for step in range(length):
            flow = min(flow, self.room[self.scratch[step]])
        for step in range(length):
            self.room[self.scratch[step]] -= flow
            self.room[self.scratch[step] ^ 1] += flow
        return flow

    cdef long long maximum_flow(self, long long source, long long sink, long long limit) noexcept:
        """Return the flow, or stop as soon as it is above `limit`."""
        cdef long long added, total = 0
        self.measure(sink)
        while self.distance[source] > 0 and total <= limit:
            added = self.augment(source)
            total += added
            if added == 0:
                self.measure(sink)
        return total


cdef bint is_exact(list capacities, edges) except -1:
    """Whether these are natural numbers, with which neither this code nor networkx rounds."""
    if not all([type(each) in (int, float) and each >= 0 and each % 1 == 0 for each in capacities]):
        return False
    total = sum(capacities)
    # networkx may push three times the total along every edge.
    return total < 2**60 if type(total) is int else 3 * total * edges < 2**53


def minimum_cut(graph, source, sink):
    """Return what `networkx.minimum_cut` does for a DiGraph, or None.

    None stands for anything unusual: a capacity that is neither a natural number nor infinite, a
    missing source or sink, or a flow without bound.
    """
    cdef dict numbers = {name: number for number, name in enumerate(graph)}
    cdef list edges = list(graph.edges(data="capacity", default=math.inf))
    finite = [capacity for _, _, capacity in edges if capacity != math.inf]
    if not is_exact(finite, len(edges)):
        return None
    if source == sink or source not in numbers or sink not in numbers:
        return None

    total = int(sum(finite))
    cdef Network network = Network(len(numbers), len(edges))
    for tail, head, capacity in edges:
        network.add_arc(numbers[tail], numbers[head], int(min(capacity, total + 1)))
        network.add_arc(numbers[head], numbers[tail], 0)
    flow = network.maximum_flow(numbers[source], numbers[sink], total)
    if flow > total:
        return None
    sink_side = {name for name, number in numbers.items() if network.distance[number] >= 0}
    return flow, (set(numbers) - sink_side, sink_side)
