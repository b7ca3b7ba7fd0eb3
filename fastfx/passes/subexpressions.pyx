"""Common subexpression elimination, by numbering values in one sweep."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.flow cimport Flow, position, prefetch_arguments
from fastfx.ir.ints cimport Ints
from fastfx.ir.layout cimport CALL_FUNCTION, CALL_MODULE, GET_ATTR, OUTPUT
from fastfx.analysis.comparison cimport Numbers, hash_arguments, same_arguments
from fastfx.passes.edits cimport erase_nodes, replace_inputs
from fastfx.analysis.effects cimport IMPURE, JOINS, SETS_MODE, UNKNOWN, WRITES, Effects
from fastfx.analysis.aliases cimport (
    ESCAPES, HAS_MUTABLE_LITERAL, OF_SOURCE, AliasSets, group_of, is_written, state_of,
)
from fastfx.analysis.gradients cimport requiring_gradients

from operator import getitem, is_

from fastfx.passes.subject import Subject


def eliminate_common_subexpressions(subject, *, pure=(), dialect=None):
    """Merge pure nodes that compute the same value, and tell whether there were any.

    Nodes are not merged across a write to what they read, a change of mode or an unknown call,
    nor if either result is written, nor if the caller gets both, or in PyTorch either, nor if both
    are operands of control flow. Nor are those whose results require gradients, by a weight or by
    the example of an input. `pure` lists targets that the user vouches for.
    """
    work = Subject(subject, dialect, pure)
    cdef Numbering numbering = Numbering(AliasSets(Effects(work.graph, work.dialect, pure)))
    rules = work.dialect.gradient_rules(work.graph) if numbering.repeats else None
    if rules is not None:
        numbering.keep_apart(requiring_gradients(numbering.storage, rules))
    if numbering.repeats:
        with work.editing():
            merge(numbering.flow, numbering.originals)
    return work.result(numbering.repeats > 0)


@cython.final
@cython.internal
cdef class Numbering:
    """Finds, for each node, the earliest node that can stand in for it."""

    cdef AliasSets storage
    cdef Flow flow
    cdef Numbers numbers
    cdef Ints originals  # by position
    cdef Py_ssize_t repeats
    cdef Ints hashes, returned, operands  # by position
    cdef Ints table  # positions, by open addressing on their hashes
    # The positions of the latest events that make earlier results unusable.
    cdef Ints latest_write  # by group
    cdef Py_ssize_t latest_barrier, latest_source_write, latest_outside_write

    def __cinit__(self, AliasSets storage not None):
        cdef Py_ssize_t i, room = 16, size = storage.flow.size
        cdef bint tracks_gradients = storage.effects.dialect.tracks_gradients
        while room < 2 * size:
            room *= 2
        self.storage, self.flow = storage, storage.flow
        self.numbers = Numbers(self.flow)
        self.originals, self.hashes = self.numbers.of, Ints(size)
        self.returned, self.operands = returned_results(storage), distinct_operands(storage)
        self.table, self.latest_write = Ints(room, -1), Ints(storage.groups.size, -1)
        self.latest_barrier = self.latest_source_write = self.latest_outside_write = -1
        for i in range(size):
            PyErr_CheckSignals()
            prefetch_arguments(self.flow, i)
            if storage.effects.flags.at[i] & IMPURE:
                self.note_effects(i)
            elif not (
                storage.marks.at[i] & HAS_MUTABLE_LITERAL
                or is_written(storage, i)
                or tracks_gradients and self.returned.at[i]
            ):
                self.number(i)

    cdef void keep_apart(self, Ints requires_gradients) noexcept:
        """Keep the repeats that are steps of the backward pass. Reading a weight is not one.

        They have been numbered alike, so their sizes and comparisons still merge.
        """
        cdef Py_ssize_t i, earlier
        for i in range(self.flow.size):
            earlier = self.originals.at[i]
            if earlier == i or self.flow.ops[i] == GET_ATTR:
                continue
            if requires_gradients.at[i] or requires_gradients.at[earlier]:
                self.originals.at[i] = i
                self.repeats -= 1

    cdef int note_effects(self, Py_ssize_t i) except -1:
        cdef AliasSets storage = self.storage
        cdef Py_ssize_t k, group
        if storage.effects.flags.at[i] & (UNKNOWN | SETS_MODE):
            self.latest_barrier = i
        for k in range(storage.write_start.at[i], storage.write_start.at[i + 1]):
            group = group_of(storage, storage.written.at[k])
            self.latest_write.at[group] = i
            if storage.origins.at[group] & OF_SOURCE:
                self.latest_source_write = i
            if storage.origins.at[group] & ~OF_SOURCE:
                self.latest_outside_write = i
        return 0

    cdef int number(self, Py_ssize_t i) except -1:
        cdef Py_ssize_t earlier, mask = self.table.size - 1
        cdef size_t code = hash_arguments(self.numbers, i, self.storage.effects.kinds.at[i])
        cdef Py_ssize_t slot = code & mask
        self.hashes.at[i] = code
        while self.table.at[slot] >= 0:
            earlier = self.table.at[slot]
            if self.hashes.at[earlier] == self.hashes.at[i] and self.same_call(earlier, i):
                if self.is_stale(earlier, i):
                    break
                if not (both(self.returned, earlier, i) or both(self.operands, earlier, i)):
                    self.returned.at[earlier] |= self.returned.at[i]
                    self.operands.at[earlier] |= self.operands.at[i]
                    self.originals.at[i] = earlier
                    self.repeats += 1
                return 0
            slot = (slot + 1) & mask
        self.table.at[slot] = i
        return 0

    cdef bint is_stale(self, Py_ssize_t earlier, Py_ssize_t i) noexcept:
        """Whether what node `i` reads may have changed since the same call at `earlier`."""
        cdef Py_ssize_t k, latest = self.latest_barrier
        latest = max(latest, self.latest_change(state_of(self.storage, i)))
        for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
            latest = max(latest, self.latest_change(self.flow.inputs[k]))
        return latest > earlier

    cdef Py_ssize_t latest_change(self, Py_ssize_t place) noexcept:
        """Return the position of the latest write that may have changed a place.

        Sources are told apart by the dialect, but an input may be any memory from outside.
        """
        cdef Py_ssize_t group = group_of(self.storage, place), latest = self.latest_write.at[group]
        if self.storage.origins.at[group]:
            latest = max(latest, self.latest_outside_write)
        if self.storage.origins.at[group] & ~OF_SOURCE:
            latest = max(latest, self.latest_source_write)
        return latest

    cdef bint same_call(self, Py_ssize_t i, Py_ssize_t j) except -1:
        cdef Ints kinds = self.storage.effects.kinds
        return kinds.at[i] == kinds.at[j] and same_arguments(self.numbers, i, self.numbers, j)


cdef inline bint both(Ints marks, Py_ssize_t first, Py_ssize_t second) noexcept:
    return marks.at[first] and marks.at[second]


cdef Ints distinct_operands(AliasSets storage):
    """Mark the nodes whose memory may reach a call whose inputs must not share any.

    The dialect's `distinct_nodes` count as such inputs.
    """
    cdef Flow flow = storage.flow
    cdef Ints marks = Ints(flow.size), needs = Ints(len(storage.effects.kind_rules), -1)
    cdef Py_ssize_t i, k, kind
    for node in storage.effects.dialect.distinct_nodes(flow.graph):
        i = position(flow, node)
        if i >= 0:
            marks.at[i] = True
    for i in reversed(range(flow.size)):
        if flow.ops[i] in (CALL_FUNCTION, CALL_MODULE):
            kind = storage.effects.kinds.at[i]
            if needs.at[kind] < 0:
                target, dialect = flow.targets[i], storage.effects.dialect
                needs.at[kind] = target is is_ or dialect.needs_distinct_inputs(target)
            if needs.at[kind]:
                for k in range(flow.input_start[i], flow.input_start[i + 1]):
                    marks.at[flow.inputs[k]] = True
        if marks.at[i]:
            for k in range(storage.alias_start.at[i], storage.alias_start.at[i + 1]):
                marks.at[storage.aliased.at[k]] = True
    return marks


cdef Ints returned_results(AliasSets storage):
    """Mark the nodes that may make something new which the caller gets.

    An input may be a list, so `a * b` on values made from inputs may hold the items of `a`. It
    never holds `a` itself, and where `a` is such a product too, its items are none of its making.
    """
    cdef Flow flow = storage.flow
    cdef Ints returned = Ints(flow.size), only_items = Ints(flow.size, True)
    cdef Py_ssize_t i, k
    cdef bint joins, picks
    for i in reversed(range(flow.size)):
        if flow.ops[i] == OUTPUT:
            for k in range(flow.input_start[i], flow.input_start[i + 1]):
                only_items.at[flow.inputs[k]] = False
        elif storage.marks.at[i] & ESCAPES:
            joins = storage.effects.flags.at[i] & (JOINS | WRITES) == JOINS
            picks = flow.targets[i] is getitem
            returned.at[i] = not (only_items.at[i] and (joins or picks))
            operands = flow.args[i][:1] if picks else flow.args[i]
            if (joins or not returned.at[i]) and is_flat(operands):
                continue
            for k in range(storage.alias_start.at[i], storage.alias_start.at[i + 1]):
                only_items.at[storage.aliased.at[k]] = False
    return returned


cdef bint is_flat(tuple args) except -1:
    """Whether no argument is a list or the like, whose items could be nodes."""
    return not any([isinstance(arg, (tuple, list, dict)) for arg in args])


cdef int merge(Flow flow, Ints originals) except -1:
    cdef Py_ssize_t i
    cdef list stand_ins = [flow.nodes[originals.at[i]] for i in range(flow.size)]
    for i in range(flow.size):
        if originals.at[i] == i:
            replace_inputs(flow, i, stand_ins)
    return erase_nodes(
        flow.graph, [flow.nodes[i] for i in range(flow.size) if originals.at[i] != i]
    )
