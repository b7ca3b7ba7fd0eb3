cimport cython

from fastfx.ir.flow cimport Flow
from fastfx.ir.ints cimport Ints
from fastfx.ir.positions cimport Positions


# The fields of an `Effect`, as bits.
cdef enum:
    ALIASES = 1 << 0
    WRITES = 1 << 1  # only where the call passes an argument that its effect writes
    WRITES_STATE = 1 << 2
    RANDOM = 1 << 3
    STAYS = 1 << 4
    CHECKS = 1 << 5
    UNKNOWN = 1 << 6
    SETS_MODE = 1 << 7
    UNFOLDABLE = 1 << 8
    CONTAINER = 1 << 9
    JOINS = 1 << 10
    GROWS = 1 << 11
    IN_REGION = 1 << 13  # it stands between a mode's ENTER and its EXIT
    # A node with one of these is never removed merely for being unused, and never merged.
    IMPURE = WRITES | WRITES_STATE | RANDOM | STAYS | CHECKS | UNKNOWN | SETS_MODE


@cython.final
cdef class EffectBits:
    cdef object effect
    cdef Py_ssize_t flags
    cdef tuple aliases, writes


@cython.final
cdef class Effects:
    cdef Flow flow
    cdef object dialect
    cdef list rules  # by position
    cdef Ints flags  # by position; placeholders and outputs are STAYS
    cdef Ints kinds  # by position: a number that nodes with the same op and target share
    cdef Py_ssize_t open_regions  # at the end of the graph

    cdef list pure
    cdef list kind_rules  # by kind; None where each node has its own
    cdef Positions functions
    cdef Ints function_kinds
    cdef dict named_kinds, decoded, immutable_types

    cdef int read_node(self, Py_ssize_t i) except -1
    cdef Py_ssize_t kind_of(self, Py_ssize_t i) except -1
    cdef Py_ssize_t new_kind(self, Py_ssize_t i) except -1
    cdef EffectBits decode(self, effect, Py_ssize_t i)
    cdef list select(self, Py_ssize_t i, tuple wanted)
    cdef bint is_immutable(self, leaf) except -1
