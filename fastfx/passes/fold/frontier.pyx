"""Choosing which constants to store: the frontier between what is folded and what runs.

Work spreads backwards from the nodes that must run. Each input of such a node is stored if it may
be, and otherwise runs too, so the frontier retreats in time proportional to the graph.

Constants that come from the same large values form a component, whose size is judged together. A
value over the size limit is stored only while the weights of its component can pay for it. Where
net size counts, a component that would repeat too much of a weight that stays stores small values.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.ints cimport Ints, append, leader, pop, unite
from fastfx.ir.layout cimport PLACEHOLDER
from fastfx.analysis.effects cimport CHECKS, IMPURE
from fastfx.passes.fold.propagation cimport (
    CONSTANT, METADATA, PINNED, UNSIZED, UNSTORABLE, Propagation, is_leaf, too_large,
)
from fastfx.analysis.aliases cimport IS_SOURCE, group_of

cdef enum:
    # A value is small up to this many bytes, or this share of a larger size limit.
    SMALL_BYTES = 4096
    SMALL_SHARE = 256
    # A component may add this share of the weights that it keeps, as a slice of one does.
    KEPT_SHARE = 4

SIZE_LIMIT = 1 << 20


@cython.final
cdef class Frontier:
    """The fate of each node, and the bytes that this adds and frees."""

    def __cinit__(self, Propagation found not None, bint keep_sources, bint prune, bint net_limit):
        cdef Py_ssize_t i, largest = 0, limit = found.size_limit
        self.found, self.storage, self.flow, self.prune = found, found.storage, found.flow, prune
        self.net_limit = net_limit
        self.small = min(limit, max(<Py_ssize_t>SMALL_BYTES, limit // SMALL_SHARE))
        for i in range(self.flow.size):
            largest = max(largest, found.sizes.at[i])
        if largest > (limit if keep_sources else self.small) or found.costs is not None:
            self.form_components()
        self.choose()
        if not keep_sources and self.components is not None and self.find_repeats():
            self.choose()
        self.count_bytes(keep_sources)

    cdef int choose(self) except -1:
        cdef Py_ssize_t i, k, state, size = self.flow.size, places = self.storage.groups.size
        cdef Ints weights
        self.fates, self.paid, self.pending = Ints(size, GONE), Ints(size), Ints()
        self.rebuilt, self.stored_members = Ints(places), Ints(places, -1)
        self.next_member, self.read = Ints(size), Ints(size)
        if self.components is not None:
            weights, self.funds = self.found.source_weights(), Ints(size, self.found.size_limit)
            for i in range(size):
                self.funds.at[leader(self.components, i)] += weights.at[i]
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

    cdef Ints constant_part(self):
        """Mark what the stored values come from, and the checks that no longer run."""
        cdef Ints roots = Ints()
        cdef Py_ssize_t i
        for i in range(self.flow.size):
            if self.fates.at[i] == STORED or (
                self.fates.at[i] == GONE and self.found.effects.flags.at[i] & CHECKS
            ):
                append(roots, i)
        return self.found.cone(roots)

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
        if user <= last_write or self.found.varies.at[group]:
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
        """Charge a value to its component, or return False if it costs too much."""
        cdef Py_ssize_t component, owner = self.found.owners.at[i], size = self.found.sizes.at[i]
        if self.components is None or size <= self.small or self.paid.at[owner]:
            return True
        component = leader(self.components, owner)
        if self.repeats.at[component]:
            self.found.reasons[i] = (
                f"storing it would add {size:,} bytes, and the weights it comes from must stay too"
            )
            if size <= SMALL_BYTES:
                self.found.oversized[i] = size
            return False
        if size > self.found.size_limit:
            if size > self.funds.at[component]:
                self.found.reasons[i], self.found.oversized[i] = too_large(size), size
                return False
            self.funds.at[component] -= size
        self.paid.at[owner] = True
        return True

    cdef int form_components(self) except -1:
        """Group the constants that come from the same weights, to judge their size together.

        A small shared value, like a scale, joins no components.
        """
        cdef Propagation found = self.found
        cdef Ints weights = found.source_weights(), tied = self.storage.tied_sources()
        cdef Ints uses = Ints(self.flow.size)
        cdef Py_ssize_t i, k, source, owner, size
        self.components, self.repeats = Ints(self.flow.size, -1), Ints(self.flow.size)
        for k in range(self.flow.input_start[self.flow.size]):
            uses.at[self.flow.inputs[k]] += 1
        for i in range(self.flow.size):
            if weights.at[leader(tied, i)] > self.small:
                unite(self.components, i, leader(tied, i))
            if found.states.at[i] & (CONSTANT | METADATA) != CONSTANT:
                continue
            for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
                source = self.flow.inputs[k]
                owner, size = found.owners.at[source], found.sizes.at[source]
                if is_leaf(self.flow, owner):
                    size = weights.at[leader(tied, owner)]
                is_large = size > self.small or found.costs is not None and (
                    found.check_costs.at[owner]
                )
                if is_large or uses.at[source] == 1 or found.states.at[source] & UNSIZED:
                    unite(self.components, i, source)
        return 0

    cdef Ints kept_sources(self):
        """Mark the leader of each set of tied sources whose memory is still needed."""
        cdef Ints kept = Ints(self.flow.size), tied = self.storage.tied_sources()
        cdef Py_ssize_t i, owner
        for i in range(self.flow.size):
            owner = self.found.owners.at[i]
            if self.fates.at[i] == RUNS and self.storage.marks.at[i] & IS_SOURCE:
                # A placeholder always stays, but its caller may drop one that nothing reads.
                kept.at[leader(tied, i)] |= self.flow.ops[i] != PLACEHOLDER or self.read.at[i]
            elif self.fates.at[i] == STORED and is_leaf(self.flow, owner):
                kept.at[leader(tied, owner)] = True
        return kept

    cdef bint find_repeats(self) except -1:
        """Mark the components that grow by repeating a weight, and tell whether there are any."""
        cdef Ints weights = self.found.source_weights(), is_kept = self.kept_sources()
        cdef Ints growth = Ints(self.flow.size), kept = Ints(self.flow.size)
        cdef Ints freed = Ints(self.flow.size)
        cdef Py_ssize_t i, component, allowed, limit = self.found.size_limit
        cdef bint any_repeats = False
        for i in range(self.flow.size):
            component = leader(self.components, i)
            growth.at[component] += self.paid.at[i] * self.found.sizes.at[i]
            if not is_kept.at[i]:
                freed.at[component] += weights.at[i]
            elif weights.at[i] > self.small:
                kept.at[component] += weights.at[i]
        for component in range(self.flow.size):
            allowed = max(self.small, min(limit, kept.at[component] // KEPT_SHARE))
            # A mere second copy of a weight is worth its size only to one who raised the limit.
            if self.net_limit and (freed.at[component] > self.small or limit > SIZE_LIMIT):
                allowed = limit
            if kept.at[component] and growth.at[component] - freed.at[component] > allowed:
                self.repeats.at[component] = any_repeats = True
        return any_repeats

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
