cimport cython

from fastfx.ir.flow cimport Flow
from fastfx.ir.ints cimport Ints
from fastfx.ir.layout cimport GET_ATTR, PLACEHOLDER
from fastfx.analysis.effects cimport Effects
from fastfx.analysis.aliases cimport AliasSets


cdef enum:
    CANDIDATE = 1 << 0  # nothing but evaluation can stop it from being constant
    CONSTANT = 1 << 1
    METADATA = 1 << 2  # it reads only the shapes and types of its inputs
    PINNED = 1 << 3  # it failed or was skipped, so it stays even if unused
    UNSTORABLE = 1 << 4
    WANTED = 1 << 5  # a node that will probably run uses it
    LOADED = 1 << 6
    HELD = 1 << 7
    AFFORDED = 1 << 8  # an owner whose memory is counted among the large bytes held
    UNSIZED = 1 << 9  # the dialect cannot store it, nor tell its size


@cython.final
cdef class Propagation:
    cdef AliasSets storage
    cdef Effects effects
    cdef Flow flow
    # By position.
    cdef Ints states
    cdef Ints owners  # the node whose memory a constant shares, which is mostly itself
    cdef Ints sizes  # the bytes of its owner; 0 if that is a leaf
    cdef list held  # what `Dialect.hold` returned, where HELD
    cdef dict reasons  # why it cannot be folded or stored, where the effect does not say
    cdef dict oversized  # its size, where a larger size limit would let it be stored
    cdef Ints varies  # by group: whether a write to it is not constant
    cdef Py_ssize_t size_limit
    cdef object costs  # None unless some source costs anything to check
    cdef Ints check_costs, work  # by position, as `costs` estimates them

    cdef object dialect, progress
    cdef list values, functions
    cdef Ints waiting  # by position: the candidates that have yet to read it
    cdef Ints weights
    cdef Py_ssize_t work_limit, total_weight, largest_weight, large_bytes_held
    cdef bint observes, refuses, outputs_escape, literals_only

    cdef Py_ssize_t find_candidates(self, skip) except -1
    cdef int price_sources(self, costs) except -1
    cdef bint may_be_constant(self, Py_ssize_t i) noexcept
    cdef int sweep(self, Py_ssize_t total) except -1
    cdef int visit(self, Py_ssize_t i) except -1
    cdef bint reads_constants(self, Py_ssize_t i) noexcept
    cdef bint load_inputs(self, Py_ssize_t i) except -1
    cdef bint evaluate(self, Py_ssize_t i) except -1
    cdef tuple arguments_of(self, Py_ssize_t i)
    cdef object call(self, Py_ssize_t i, tuple args, kwargs)
    cdef bint is_hopeless(self, Py_ssize_t i, size) except -1
    cdef bint measure(self, Py_ssize_t i, value) except -1
    cdef int finish(self, Py_ssize_t i) except -1
    cdef int release(self, Py_ssize_t i) except -1
    cdef int hold(self, Py_ssize_t i) except -1
    cdef Ints source_weights(self)
    cdef Ints cone(self, Ints roots)
    cdef Ints sources_read(self, Ints inside)
    cdef int replay(self, Ints missing) except -1


cdef inline bint is_leaf(Flow flow, Py_ssize_t i) noexcept:
    """Whether a node's value is given to the graph, not computed by it."""
    return flow.ops[i] == GET_ATTR or flow.ops[i] == PLACEHOLDER


cdef str too_large(size)
