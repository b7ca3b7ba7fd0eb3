cimport cython

from fastfx.ir.flow cimport Flow
from fastfx.ir.ints cimport Ints, leader
from fastfx.ir.layout cimport CALL_MODULE
from fastfx.analysis.effects cimport Effects


# What is known of one node.
cdef enum:
    IS_SOURCE = 1 << 0
    ESCAPES = 1 << 1  # the caller may get its value, or a view of it
    HAS_MUTABLE_LITERAL = 1 << 2

# What memory a group may include. A group with none of these is made anew by each call.
cdef enum:
    OF_INPUT = 1 << 0
    OF_SOURCE = 1 << 1
    OF_LITERAL = 1 << 2
    OF_UNKNOWN = 1 << 3


@cython.final
cdef class AliasSets:
    cdef Effects effects
    cdef Flow flow
    cdef Ints marks  # by position
    # Node i may alias the nodes aliased[alias_start[i]:alias_start[i + 1]].
    cdef Ints alias_start, aliased
    # Node i may write the places written[write_start[i]:write_start[i + 1]].
    cdef Ints write_start, written
    # By group: its OF_ bits, and the position of the last node that may write to it, or -1.
    cdef Ints origins, last_write
    cdef bint writes_inputs

    cdef Ints groups  # disjoint sets of places
    cdef Ints depths  # by position: how many levels of list or tuple the value may have
    cdef Ints tied
    cdef Ints writers, earlier_write, latest_write  # each group's writes, as a linked list

    cdef int read_node(self, Py_ssize_t i) except -1
    cdef int read_aliases(self, Py_ssize_t i) except -1
    cdef int read_writes(self, Py_ssize_t i) except -1
    cdef bint gather(self, argument, Ints found, int depth) except -1
    cdef bint joins_containers(self, Py_ssize_t i) except -1
    cdef Py_ssize_t depth_of(self, argument, int depth) except -1
    cdef int sum_up_groups(self) except -1
    cdef int mark_escapes(self) except -1
    cdef Ints tied_sources(self)
    cdef int list_writers(self, Py_ssize_t group, Ints found) except -1


cdef inline Py_ssize_t state_of(AliasSets storage, Py_ssize_t source) noexcept:
    """The place of what a source reads. Only a module's state is apart from the node's value."""
    return source + storage.flow.size if storage.flow.ops[source] == CALL_MODULE else source


cdef inline Py_ssize_t group_of(AliasSets storage, Py_ssize_t place) noexcept:
    return leader(storage.groups, place)


cdef inline bint is_written(AliasSets storage, Py_ssize_t place) noexcept:
    return storage.last_write.at[group_of(storage, place)] >= 0
