"""Which values may require gradients, found by following them from where they start."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.flow cimport Flow, position
from fastfx.ir.ints cimport Ints
from fastfx.ir.layout cimport CALL_MODULE, GET_ATTR, OUTPUT, PLACEHOLDER
from fastfx.analysis.effects cimport UNKNOWN
from fastfx.analysis.aliases cimport (
    HAS_MUTABLE_LITERAL, IS_SOURCE, OF_INPUT, OF_SOURCE, AliasSets, group_of, state_of,
)

from fastfx.analysis.dialect import Gradient

cdef object FROM_FIRST = Gradient.FROM_FIRST, FROM_ANY = Gradient.FROM_ANY, OWN = Gradient.OWN


cdef Ints requiring_gradients(AliasSets storage, rules):
    """Mark the nodes whose results may require gradients, by a dialect's `GradientRules`."""
    cdef Propagation propagation = Propagation(storage, rules)
    # A buffer that is written with a gradient still has it when the next call begins.
    while propagation.sweep():
        pass
    return propagation.marks


@cython.final
@cython.internal
cdef class Propagation:
    cdef AliasSets storage
    cdef Flow flow
    cdef object rules
    cdef Ints marks  # by position
    cdef Ints may_start  # by kind; -1 until asked
    # The positions of the latest writes that may have made values require gradients.
    cdef Ints latest_write  # by group; the graph's size for a source, whose value outlives a call
    cdef Py_ssize_t latest_input_write

    def __cinit__(self, AliasSets storage not None, rules):
        self.storage, self.flow, self.rules = storage, storage.flow, rules
        self.marks, self.latest_write = Ints(self.flow.size), Ints(storage.groups.size, -1)
        self.may_start = Ints(len(storage.effects.kind_rules), -1)

    cdef bint sweep(self) except -1:
        """Mark the nodes in order, and tell whether a gradient was written to a further source."""
        cdef Py_ssize_t i
        cdef bint is_reached, found = False
        self.latest_input_write = -1
        for i in range(self.flow.size):
            PyErr_CheckSignals()
            if self.flow.ops[i] != OUTPUT:
                is_reached = self.is_reached(i)
                self.marks.at[i] = self.marks.at[i] or self.requires(i, is_reached)
                if is_reached or self.marks.at[i]:
                    found |= self.note_writes(i)
        return found

    cdef bint is_reached(self, Py_ssize_t i) noexcept:
        cdef Py_ssize_t k
        for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
            if self.requires_now(self.flow.inputs[k]):
                return True
        return False

    cdef bint requires_now(self, Py_ssize_t i) noexcept:
        """Whether a value required gradients when it was made, or may since a later write."""
        cdef Py_ssize_t group = group_of(self.storage, i)
        return (
            self.marks.at[i]
            or self.latest_write.at[group] > i
            or self.storage.origins.at[group] & OF_INPUT and self.latest_input_write > i
        )

    cdef bint requires(self, Py_ssize_t i, bint is_reached) except -1:
        cdef Py_ssize_t first
        if self.storage.effects.flags.at[i] & UNKNOWN or self.reads_written_source(i):
            return True
        if self.storage.marks.at[i] & HAS_MUTABLE_LITERAL:
            is_reached |= bool(self.rules.has_trainable_literal(self.flow.nodes[i]))
        if not (is_reached or self.could_start(i)):
            return False
        answer = self.rules.gradient(self.flow.nodes[i])
        if answer is FROM_FIRST:
            first = position(self.flow, self.flow.args[i][0]) if self.flow.args[i] else -1
            return is_reached if first < 0 else self.requires_now(first)
        return answer is OWN or answer is FROM_ANY and is_reached

    cdef bint reads_written_source(self, Py_ssize_t i) noexcept:
        if not self.storage.marks.at[i] & IS_SOURCE:
            return False
        return self.latest_write.at[group_of(self.storage, state_of(self.storage, i))] > i

    cdef bint could_start(self, Py_ssize_t i) except -1:
        cdef Py_ssize_t kind = self.storage.effects.kinds.at[i]
        if self.flow.ops[i] in (PLACEHOLDER, GET_ATTR, CALL_MODULE) or self.flow.kwargs[i]:
            return True
        if self.may_start.at[kind] < 0:
            self.may_start.at[kind] = bool(self.rules.may_start(self.flow.targets[i]))
        return self.may_start.at[kind]

    cdef bint note_writes(self, Py_ssize_t i) noexcept:
        """Pass a node's gradient to what it writes, and tell if that is a further source."""
        cdef AliasSets storage = self.storage
        cdef Py_ssize_t k, group
        cdef bint found = False
        for k in range(storage.write_start.at[i], storage.write_start.at[i + 1]):
            group = group_of(storage, storage.written.at[k])
            if storage.origins.at[group] & OF_INPUT:
                self.latest_input_write = i  # The caller may pass one tensor twice.
            if storage.origins.at[group] & OF_SOURCE:
                found |= self.latest_write.at[group] != self.flow.size
                self.latest_write.at[group] = self.flow.size
            else:
                self.latest_write.at[group] = i
        return found
