"""Which values may share memory, which of them are written, and which reach the caller.

A *place* is a node's value, numbered by the node's position, or the state of the module that a
node calls. Places that may overlap form a *group*, and a write to one counts for the whole group.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.arguments cimport check_depth, is_scalar
from fastfx.ir.flow cimport position, prefetch_arguments
from fastfx.ir.ints cimport Ints, append, unite
from fastfx.ir.layout cimport CALL_MODULE, GET_ATTR, MAX_DEPTH, OUTPUT, PLACEHOLDER
from fastfx.analysis.effects cimport (
    ALIASES, CONTAINER, JOINS, UNKNOWN, WRITES, WRITES_STATE, Effects, EffectBits,
)

from operator import getitem, mul


@cython.final
cdef class AliasSets:
    """The memory of a graph's values. `constant_inputs` are placeholders to treat as sources."""

    def __cinit__(self, Effects effects not None, constant_inputs=()):
        cdef Py_ssize_t i, size = effects.flow.size
        self.effects, self.flow = effects, effects.flow
        self.marks, self.depths = Ints(size), Ints(size)
        self.alias_start, self.aliased = Ints(size + 1), Ints()
        self.write_start, self.written = Ints(size + 1), Ints()
        self.groups, self.last_write = Ints(2 * size, -1), Ints(2 * size, -1)
        self.origins = Ints(2 * size)
        for node in constant_inputs:
            i = position(self.flow, node)
            if i < 0 or self.flow.ops[i] != PLACEHOLDER:
                raise ValueError(f"{node} is not a placeholder of this graph")
            self.marks.at[i] = IS_SOURCE
        for i in range(size):
            PyErr_CheckSignals()
            prefetch_arguments(self.flow, i)
            self.read_node(i)
            self.alias_start.at[i + 1] = self.aliased.size
            self.write_start.at[i + 1] = self.written.size
        if self.written.size:
            self.sum_up_groups()
        self.mark_escapes()

    cdef int read_node(self, Py_ssize_t i) except -1:
        cdef Py_ssize_t flags = self.effects.flags.at[i]
        if self.flow.ops[i] in (GET_ATTR, CALL_MODULE):
            self.marks.at[i] |= IS_SOURCE
        if self.marks.at[i] & IS_SOURCE:
            self.origins.at[state_of(self, i)] |= OF_SOURCE
        elif self.flow.ops[i] == PLACEHOLDER:
            self.origins.at[i] |= OF_INPUT
            if not self.effects.dialect.is_array(self.flow.nodes[i]):
                self.depths.at[i] = MAX_DEPTH
        if flags & CONTAINER:
            self.depths.at[i] = MAX_DEPTH if self.flow.ops[i] == GET_ATTR else 1
        if self.gather(self.flow.args[i], None, 0) or (
            self.flow.kwargs[i] and self.gather(self.flow.kwargs[i], None, 0)
        ):
            self.marks.at[i] |= HAS_MUTABLE_LITERAL
        if flags & ALIASES:
            self.read_aliases(i)
        if flags & (WRITES | WRITES_STATE | UNKNOWN):
            self.read_writes(i)
        return 0

    cdef int read_aliases(self, Py_ssize_t i) except -1:
        cdef EffectBits rule = <EffectBits>self.effects.rules[i]
        cdef Py_ssize_t k, depth, first = self.aliased.size
        cdef bint joins = rule.flags & JOINS and self.joins_containers(i)
        cdef tuple wanted = rule.writes if rule.flags & JOINS and not joins else rule.aliases
        if not wanted:
            return 0
        for argument in self.effects.select(i, wanted):
            depth = self.depth_of(argument, 0)
            if joins and not rule.writes and not depth:
                continue  # the number that a list is multiplied by
            if self.gather(argument, self.aliased, 0) and not rule.flags & UNKNOWN:
                self.origins.at[i] |= OF_LITERAL
            if self.flow.targets[i] is getitem:
                depth -= isinstance(self.flow.args[i][-1], (int, str))
            elif not rule.flags & (JOINS | CONTAINER):
                continue
            self.depths.at[i] = max(self.depths.at[i], depth + (rule.flags & CONTAINER != 0))
        for k in range(first, self.aliased.size):
            unite(self.groups, i, self.aliased.at[k])
        return 0

    cdef int read_writes(self, Py_ssize_t i) except -1:
        cdef EffectBits rule = <EffectBits>self.effects.rules[i]
        if rule.flags & UNKNOWN:
            # It aliases all that it receives, so one write stands for them all.
            self.origins.at[i] |= OF_UNKNOWN
            self.depths.at[i] = MAX_DEPTH
            unite(self.groups, i, state_of(self, i))
            return append(self.written, i)
        if self.gather(self.effects.select(i, rule.writes), self.written, 0):
            self.origins.at[i] |= OF_LITERAL
            append(self.written, i)
        if rule.flags & WRITES_STATE:
            append(self.written, state_of(self, i))
        return 0

    cdef bint gather(self, argument, Ints found, int depth) except -1:
        """Append the nodes in an argument to `found`, if given. Tell if a literal is mutable."""
        cdef Py_ssize_t at
        cdef bint mutable = False
        if type(argument) is not tuple:
            at = position(self.flow, argument)
            if at >= 0:
                return found is not None and append(found, at)
            if isinstance(argument, dict):
                argument = tuple(argument.values())
            elif type(argument) is slice:
                argument = (argument.start, argument.stop, argument.step)
            elif isinstance(argument, (tuple, list)):
                argument = tuple(argument)
            else:
                return not self.effects.is_immutable(argument)
        check_depth(depth)
        for item in <tuple>argument:
            if not is_scalar(item):
                mutable |= self.gather(item, found, depth + 1)
        return mutable

    cdef bint joins_containers(self, Py_ssize_t i) except -1:
        """Whether a node that JOINS may be working on lists or tuples, rather than arrays."""
        cdef tuple args = self.flow.args[i]
        if len(args) != 2 or self.effects.flags.at[i] & WRITES:
            return len(args) == 0 or self.depth_of(args[0], 0) > 0
        cdef Py_ssize_t left = self.depth_of(args[0], 0), right = self.depth_of(args[1], 0)
        return (max(left, right) if self.flow.targets[i] is mul else min(left, right)) > 0

    cdef Py_ssize_t depth_of(self, argument, int depth) except -1:
        cdef Py_ssize_t deepest = 0, at = position(self.flow, argument)
        if at >= 0:
            return self.depths.at[at]
        if not isinstance(argument, (tuple, list, dict)):
            return 0
        check_depth(depth)
        for item in argument.values() if isinstance(argument, dict) else argument:
            deepest = max(deepest, self.depth_of(item, depth + 1))
        return deepest + 1

    cdef int sum_up_groups(self) except -1:
        cdef Py_ssize_t i, k, group, written_origins = 0, size = self.flow.size
        cdef Ints tied = self.tied_sources()
        self.writers, self.earlier_write = Ints(self.written.size), Ints(self.written.size)
        self.latest_write = Ints(2 * size, -1)
        for i in range(size):
            if tied.at[i] >= 0:
                unite(self.groups, state_of(self, i), state_of(self, tied.at[i]))
        for i in range(2 * size):
            self.origins.at[group_of(self, i)] |= self.origins.at[i]
        for i in range(size):
            for k in range(self.write_start.at[i], self.write_start.at[i + 1]):
                group = group_of(self, self.written.at[k])
                self.last_write.at[group] = self.writers.at[k] = i
                self.earlier_write.at[k] = self.latest_write.at[group]
                self.latest_write.at[group] = k
                written_origins |= self.origins.at[group]
        self.writes_inputs = written_origins & OF_INPUT != 0
        if written_origins & OF_LITERAL:
            # An array among a node's arguments may be any of the module's attributes.
            for i in range(2 * size):
                if self.origins.at[i] & OF_SOURCE:
                    self.last_write.at[group_of(self, i)] = size
        return 0

    cdef int mark_escapes(self) except -1:
        cdef Py_ssize_t i, k
        for i in reversed(range(self.flow.size)):
            if self.flow.ops[i] == OUTPUT:
                for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
                    self.marks.at[self.flow.inputs[k]] |= ESCAPES
            elif self.marks.at[i] & ESCAPES:
                for k in range(self.alias_start.at[i], self.alias_start.at[i + 1]):
                    self.marks.at[self.aliased.at[k]] |= ESCAPES
        return 0

    cdef Ints tied_sources(self):
        """Return the sources that read the same memory, as disjoint sets of positions."""
        cdef Py_ssize_t i, kind
        cdef dict readers = {}
        cdef Ints tied, first_of_kind
        if self.tied is not None:
            return self.tied
        tied, first_of_kind = Ints(self.flow.size, -1), Ints(len(self.effects.kind_rules), -1)
        for i in range(self.flow.size):
            if not self.marks.at[i] & IS_SOURCE:
                continue
            kind = self.effects.kinds.at[i]
            if kind >= 0 and first_of_kind.at[kind] >= 0:
                unite(tied, i, first_of_kind.at[kind])
                continue
            if kind >= 0:
                first_of_kind.at[kind] = i
            for key in self.effects.dialect.storages(self.flow.nodes[i]):
                unite(tied, i, readers.setdefault(key, i))
        self.tied = tied
        return tied

    cdef int list_writers(self, Py_ssize_t group, Ints found) except -1:
        """Append the positions of the nodes that may write to a group."""
        cdef Py_ssize_t k = self.latest_write.at[group] if self.written.size else -1
        while k >= 0:
            append(found, self.writers.at[k])
            k = self.earlier_write.at[k]
        return 0
