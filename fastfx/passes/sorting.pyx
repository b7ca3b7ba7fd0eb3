"""Stable topological sorting."""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.flow cimport Flow
from fastfx.ir.ints cimport Ints, append, pop

from fastfx.errors import GraphError
from fastfx.passes.subject import Subject

cdef enum:
    NAMES_SHOWN = 20


class CycleError(GraphError):
    """The graph has a cycle. `nodes` are on it, and each uses the next."""

    def __init__(self, nodes):
        self.nodes = list(nodes)
        names = [str(node) for node in self.nodes[:NAMES_SHOWN]]
        if len(self.nodes) > NAMES_SHOWN:
            names.append(f"... {len(self.nodes) - NAMES_SHOWN:,} more")
        super().__init__(f"the graph has a cycle: {' uses '.join(names + names[:1])}")

    def __reduce__(self):
        return type(self), ([str(node) for node in self.nodes],)


def sort_topologically(subject, *, dialect=None):
    """Put each node of a module or graph after its inputs, and tell whether any moved.

    A node is delayed only until its inputs are there; the others keep their order.

    Raises:
        CycleError: There is no such order. The graph is left as it was.
    """
    work = Subject(subject, dialect)
    cdef Flow flow = Flow(work.graph)
    if flow.is_sorted:
        return work.result(False)
    cdef list order = stable_order(flow)
    with work.editing():
        previous = order[0]
        if previous is not flow.nodes[0]:
            flow.nodes[0].prepend(previous)
        for node in order[1:]:
            PyErr_CheckSignals()
            if previous.next is not node:
                previous.append(node)
            previous = node
    return work.result(True)


def stable_order(Flow flow not None):
    """Return the nodes, always taking the earliest one whose inputs have all been taken."""
    if flow.is_sorted:
        return list(flow.nodes)
    cdef Py_ssize_t i, k, edges = flow.input_start[flow.size], scanned = 0
    cdef Ints unmet = Ints(flow.size), ready = Ints()
    # Each node's uses, as a linked list of edges.
    cdef Ints first_use = Ints(flow.size, -1), next_use = Ints(edges), users = Ints(edges)
    cdef list order = []
    for i in range(flow.size):
        unmet.at[i] = flow.input_start[i + 1] - flow.input_start[i]
        for k in range(flow.input_start[i], flow.input_start[i + 1]):
            users.at[k], next_use.at[k] = i, first_use.at[flow.inputs[k]]
            first_use.at[flow.inputs[k]] = k
    # Only the nodes that the scan had to pass over go through the heap.
    while ready.size or scanned < flow.size:
        if ready.size:
            i = take_least(ready)
        else:
            i = scanned
            scanned += 1
            if unmet.at[i]:
                continue
        order.append(flow.nodes[i])
        k = first_use.at[i]
        while k >= 0:
            unmet.at[users.at[k]] -= 1
            if not unmet.at[users.at[k]] and users.at[k] < scanned:
                add_to_heap(ready, users.at[k])
            k = next_use.at[k]
    if len(order) < flow.size:
        raise CycleError(find_cycle(flow, unmet))
    return order


cdef list find_cycle(Flow flow, Ints unmet):
    """Return a cycle among the nodes that sorting left over.

    Every node that is left over has an input that is too, so following those must loop.
    """
    cdef Ints path = Ints(), step_of = Ints(flow.size, -1)
    cdef Py_ssize_t k, i = 0
    while not unmet.at[i]:
        i += 1
    while step_of.at[i] < 0:
        step_of.at[i] = path.size
        append(path, i)
        k = flow.input_start[i]
        while not unmet.at[flow.inputs[k]]:
            k += 1
        i = flow.inputs[k]
    return [flow.nodes[path.at[k]] for k in range(step_of.at[i], path.size)]


cdef int add_to_heap(Ints heap, Py_ssize_t value) except -1:
    cdef Py_ssize_t hole = heap.size
    append(heap, value)
    while hole and heap.at[(hole - 1) // 2] > value:
        heap.at[hole] = heap.at[(hole - 1) // 2]
        hole = (hole - 1) // 2
    heap.at[hole] = value
    return 0


cdef Py_ssize_t take_least(Ints heap) noexcept:
    cdef Py_ssize_t least = heap.at[0], value = pop(heap), hole = 0, child = 1
    while child < heap.size:
        child += child + 1 < heap.size and heap.at[child + 1] < heap.at[child]
        if heap.at[child] >= value:
            break
        heap.at[hole] = heap.at[child]
        hole, child = child, 2 * child + 1
    heap.at[hole] = value
    return least
