cimport cython

from fastfx.analysis.aliases cimport AliasSets
from fastfx.analysis.effects cimport EffectBits
from fastfx.ir.ints cimport Ints
from fastfx.ir.layout cimport Host, NodeBase, as_node
from fastfx.ir.positions cimport Positions, position_in


# What is known of one node, beside the bits of its effect.
cdef enum:
    IS_CONSTANT = 1 << 0
    IS_BARRIER = 1 << 1  # it is counted in `barriers`
    IS_ERASED = 1 << 2


@cython.final
cdef class Kind:
    cdef object op, target
    cdef tuple keys
    cdef object schema  # None if each node has its own
    cdef bint has_schema
    cdef EffectBits effect  # None if each node has its own
    cdef bint has_effect
    cdef list plans  # the rules that may match here; None until the driver has looked
    cdef set feeds  # the rules whose `input_keys` it has one of; None likewise


@cython.final
cdef class Facts:
    cdef object graph, language
    cdef Host host
    cdef Py_ssize_t first_new  # the slots below are the positions at the start

    # By slot
    cdef Positions slots
    cdef list nodes, kinds, effects
    cdef Ints flags, marks
    cdef Ints order  # a new node has that of the node before which it was put
    cdef Ints barriers, modes  # how many come before it
    cdef Ints groups  # alias sets, as disjoint sets of slots
    # By group
    cdef Ints last_write  # in `order`, or -1
    cdef Ints returned  # how many of the graph's outputs are in it
    cdef Ints outside  # whether it may be an input's memory, or a weight's

    cdef dict known_kinds

    cdef int read_nodes(self, AliasSets aliases) except -1
    cdef int read_groups(self, AliasSets aliases) except -1
    cdef Kind kind_for(self, op, target)
    cdef object schema_of(self, Kind kind)
    cdef EffectBits effect_of(self, Kind kind, node)
    cdef Py_ssize_t add(self, node, Py_ssize_t anchor) except -1
    cdef list aliased(self, Py_ssize_t slot)
    cdef int unite(self, Py_ssize_t first, Py_ssize_t second) except -1
    cdef bint precedes(self, Py_ssize_t first, Py_ssize_t second) except -1
    cdef list inputs(self, Py_ssize_t slot)
    cdef list users(self, Py_ssize_t slot)
    cdef Py_ssize_t count_users(self, Py_ssize_t slot) except -1
    cdef bint is_idle(self, Py_ssize_t slot) except -1
    cdef bint is_unused(self, Py_ssize_t slot) except -1
    cdef int erase(self, Py_ssize_t slot) except -1
    cdef int erase_unused(self, list candidates, set replaced) except -1
    cdef int collect(self, argument, list found) except -1


cdef inline Py_ssize_t slot_of(Facts facts, value) noexcept:
    """Return -1 for anything but a node of the graph."""
    return position_in(facts.slots, value)


cdef inline tuple args_of(Facts facts, node):
    return tuple(node.args if facts.host is None else as_node(facts.host, node)._args)


cdef inline object kwargs_of(Facts facts, node):
    return node.kwargs if facts.host is None else as_node(facts.host, node)._kwargs
