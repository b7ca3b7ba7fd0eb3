"""Choosing which constants to store: the frontier between what is folded and what runs.

Work spreads backwards from the nodes that must run. Each input of such a node is stored if it may
be, and otherwise runs too, so the frontier retreats in time proportional to the graph.

Constants that are computed from the same large values form a *family*. A value over the size limit
is stored only while the weights of its family can pay for it. Where net size counts, a family
that would mostly repeat a weight that must stay anyway is *barred*: it stores only small values.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.ints cimport Ints, append, leader, pop, unite
from fastfx.ir.layout cimport PLACEHOLDER
from fastfx.passes.effects cimport IMPURE
from fastfx.passes.propagation cimport (
    CONSTANT, INFERRED, PINNED, UNSIZED, UNSTORABLE, Propagation, is_leaf, too_large,
)
from fastfx.passes.storage cimport IS_SOURCE, group_of

cdef enum:
    # A value is small up to this many bytes, or this share of a larger size limit.
    SMALL_BYTES = 4096
    SMALL_SHARE = 256
    # A family may add this share of the weights that it keeps, as a slice of one does.
    KEPT_SHARE = 4


@cython.final
cdef class Frontier:
    """The fate of each node, and the bytes that this adds and frees."""

    def __cinit__(self, Propagation found not None, bint keep_sources, bint prune):
        cdef Py_ssize_t i, largest = 0, limit = found.size_limit
        self.found, self.storage, self.flow, self.prune = found, found.storage, found.flow, prune
        self.small = min(limit, max(<Py_ssize_t>SMALL_BYTES, limit // SMALL_SHARE))
        for i in range(self.flow.size):
            largest = max(largest, found.sizes.at[i])
        if largest > (limit if keep_sources else self.small):
            self.form_families()
        self.choose()
        if not keep_sources and self.families is not None and self.bar_duplicates():
            self.choose()
        self.count_bytes(keep_sources)

    cdef int choose(self) except -1:
        cdef Py_ssize_t i, k, state, size = self.flow.size, places = self.storage.groups.size
        cdef Ints weights
        self.fates, self.paid, self.pending = Ints(size, GONE), Ints(size), Ints()
        self.rebuilt, self.stored_members = Ints(places), Ints(places, -1)
        self.next_member, self.read = Ints(size), Ints(size)
        if self.families is not None:
            weights, self.funds = self.found.source_weights(), Ints(size, self.found.size_limit)
            for i in range(size):
                self.funds.at[leader(self.families, i)] += weights.at[i]
        for i in range(size):
            state = self.found.states.at[i]
            if self.flow.ops[i] == PLACEHOLDER or state & PINNED:
                self.start(i)
            elif not state & CONSTANT:
                if not self.prune or self.found.effects.flags.at[i] & IMPURE:
                    self.start(i)
            elif not self.prune and is_leaf(self.flow, i) and self.flow.last_user[i] < 0:
                self.start(i)
        while self.pending.size:
            PyErr_CheckSignals()
            i = pop(self.pending)
            for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
                self.provide(self.flow.inputs[k], i)
        return 0

    cdef int start(self, Py_ssize_t i) except -1:
        """Make a node run on each call."""
        if self.fates.at[i] != RUNS:
            self.fates.at[i] = RUNS
            append(self.pending, i)
        return 0

    cdef int provide(self, Py_ssize_t i, Py_ssize_t user) except -1:
        """See to it that `user`, which runs, finds the value of node `i`."""
        cdef Py_ssize_t state = self.found.states.at[i], group = group_of(self.storage, i)
        cdef Py_ssize_t last_write = self.storage.last_write.at[group]
        self.read.at[i] = True
        if user <= last_write or self.found.spoiled.at[group]:
            # What would be stored is the value after its last write, and no writer may get that.
            self.rebuild(group)
        if self.fates.at[i] != GONE:
            return 0
        if not state & CONSTANT or is_leaf(self.flow, i):
            return self.start(i)
        if self.rebuilt.at[group] or state & UNSTORABLE or not self.pay_for(i):
            if last_write >= 0:
                self.rebuild(group)
            return self.start(i)
        self.fates.at[i] = STORED
        if last_write >= 0:
            self.next_member.at[i] = self.stored_members.at[group]
            self.stored_members.at[group] = i
        return 0

    cdef int rebuild(self, Py_ssize_t group) except -1:
        """Give up storing a temporary that is written: all of its writes run on each call."""
        cdef Py_ssize_t member = self.stored_members.at[group]
        if self.rebuilt.at[group]:
            return 0
        self.rebuilt.at[group] = True
        cdef Ints writers = Ints()
        self.storage.list_writers(group, writers)
        while writers.size:
            self.start(pop(writers))
        while member >= 0:
            self.start(member)
            member = self.next_member.at[member]
        return 0

    cdef bint pay_for(self, Py_ssize_t i) except -1:
        """Charge a value to its family, or return False if it costs too much."""
        cdef Py_ssize_t family, owner = self.found.owners.at[i], size = self.found.sizes.at[i]
        if self.families is None or size <= self.small or self.paid.at[owner]:
            return True
        family = leader(self.families, owner)
        if self.barred.at[family]:
            self.found.reasons[i] = (
                f"storing it would add {size:,} bytes, and the weights it comes from must stay too"
            )
            return False
        if size > self.found.size_limit:
            if size > self.funds.at[family]:
                self.found.reasons[i] = too_large(size)
                return False
            self.funds.at[family] -= size
        self.paid.at[owner] = True
        return True

    cdef int form_families(self) except -1:
        """A small value with several users, like a shared scale, does not relate them."""
        cdef Propagation found = self.found
        cdef Ints weights = found.source_weights(), twins = self.storage.tied_sources()
        cdef Ints uses = Ints(self.flow.size)
        cdef Py_ssize_t i, k, source, owner, size
        self.families, self.barred = Ints(self.flow.size, -1), Ints(self.flow.size)
        for k in range(self.flow.input_start[self.flow.size]):
            uses.at[self.flow.inputs[k]] += 1
        for i in range(self.flow.size):
            if weights.at[leader(twins, i)] > self.small:
                unite(self.families, i, leader(twins, i))
            if found.states.at[i] & (CONSTANT | INFERRED) != CONSTANT:
                continue
            for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
                source = self.flow.inputs[k]
                owner, size = found.owners.at[source], found.sizes.at[source]
                if is_leaf(self.flow, owner):
                    size = weights.at[leader(twins, owner)]
                if size > self.small or uses.at[source] == 1 or found.states.at[source] & UNSIZED:
                    unite(self.families, i, source)
        return 0

    cdef Ints kept_sources(self):
        """Mark the leader of each set of tied sources whose memory is still needed."""
        cdef Ints kept = Ints(self.flow.size), twins = self.storage.tied_sources()
        cdef Py_ssize_t i, owner
        for i in range(self.flow.size):
            owner = self.found.owners.at[i]
            if self.fates.at[i] == RUNS and self.storage.marks.at[i] & IS_SOURCE:
                # A placeholder always stays, but its caller may drop one that nothing reads.
                kept.at[leader(twins, i)] |= self.flow.ops[i] != PLACEHOLDER or self.read.at[i]
            elif self.fates.at[i] == STORED and is_leaf(self.flow, owner):
                kept.at[leader(twins, owner)] = True
        return kept

    cdef bint bar_duplicates(self) except -1:
        """Bar the families that grow by repeating a weight, and tell whether there are any."""
        cdef Ints weights = self.found.source_weights(), is_kept = self.kept_sources()
        cdef Ints growth = Ints(self.flow.size), kept = Ints(self.flow.size)
        cdef Py_ssize_t i, family, allowed
        cdef bint any_barred = False
        for i in range(self.flow.size):
            family = leader(self.families, i)
            growth.at[family] += self.paid.at[i] * self.found.sizes.at[i]
            if not is_kept.at[i]:
                growth.at[family] -= weights.at[i]
            elif weights.at[i] > self.small:
                kept.at[family] += weights.at[i]
        for family in range(self.flow.size):
            allowed = max(self.small, min(self.found.size_limit, kept.at[family] // KEPT_SHARE))
            if kept.at[family] and growth.at[family] > allowed:
                self.barred.at[family] = any_barred = True
        return any_barred

    cdef int count_bytes(self, bint keep_sources) except -1:
        cdef Ints weights, is_kept, counted = Ints(self.flow.size)
        cdef Py_ssize_t i
        for i in range(self.flow.size):
            if self.fates.at[i] == STORED and not counted.at[self.found.owners.at[i]]:
                counted.at[self.found.owners.at[i]] = True
                self.bytes_added += self.found.sizes.at[i]
        if not keep_sources:
            weights, is_kept = self.found.source_weights(), self.kept_sources()
            for i in range(self.flow.size):
                self.bytes_freed += 0 if is_kept.at[i] else weights.at[i]
        return 0
