cimport cython

from fastfx.ir.flow cimport Flow
from fastfx.ir.ints cimport Ints
from fastfx.passes.fold.propagation cimport Propagation
from fastfx.analysis.aliases cimport AliasSets


cdef enum Fate:
    GONE, STORED, RUNS


@cython.final
cdef class Frontier:
    cdef Ints fates  # by position
    cdef Py_ssize_t bytes_added, bytes_freed

    cdef Propagation found
    cdef AliasSets storage
    cdef Flow flow
    cdef bint prune, net_limit
    cdef Py_ssize_t small
    cdef Ints pending  # nodes that run, and whose inputs have yet to be provided
    cdef Ints read  # by position: whether a node that runs uses it
    cdef Ints paid  # by position: whether an owner's memory is counted already
    cdef Ints rebuilt  # by group: whether each call must make and write it
    cdef Ints stored_members, next_member  # each written group's stored nodes, as a linked list
    cdef Ints components  # disjoint sets of positions; None if size is no concern
    cdef Ints funds  # by component: the bytes that it may yet store over the size limit
    cdef Ints repeats  # by component: whether it would mostly repeat a weight that stays

    cdef int choose(self) except -1
    cdef Ints constant_part(self)
    cdef int start(self, Py_ssize_t i) except -1
    cdef int provide(self, Py_ssize_t i, Py_ssize_t user) except -1
    cdef int rebuild(self, Py_ssize_t group) except -1
    cdef bint pay_for(self, Py_ssize_t i) except -1
    cdef int form_components(self) except -1
    cdef Ints kept_sources(self)
    cdef bint find_repeats(self) except -1
    cdef int count_bytes(self, bint keep_sources) except -1
