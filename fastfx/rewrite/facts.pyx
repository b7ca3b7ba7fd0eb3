"""What is known of each node of a graph, kept up to date while rules edit it.

Each node has a *slot*: its position at the start, or the next free number if it is new. A
*barrier* is a node that writes, draws random numbers, changes a mode or is unknown.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.analysis.aliases cimport HAS_MUTABLE_LITERAL, AliasSets, group_of, is_written
from fastfx.analysis.effects cimport (
    ALIASES, CHECKS, CONTAINER, IMPURE, IN_REGION, JOINS, RANDOM, SETS_MODE, UNFOLDABLE, UNKNOWN,
    WRITES, WRITES_STATE, EffectBits, Effects,
)
from fastfx.ir.flow cimport Flow
from fastfx.ir.ints cimport Ints, append, leader
from fastfx.ir.layout cimport (
    CALL_FUNCTION, CALL_METHOD, GET_ATTR, OUTPUT, PLACEHOLDER, Host, as_node,
)
from fastfx.ir.uses cimport user_count, user_list, visit_inputs

from operator import getitem

from fastfx.analysis.dialect import Effect
from fastfx.rewrite.language import Schema

cdef enum:
    BARRIER = WRITES | WRITES_STATE | RANDOM | UNKNOWN | SETS_MODE
    NEVER_CONSTANT = IMPURE | UNFOLDABLE | IN_REGION
    # A weight may have a million users, so only so few are looked at to see if all are idle.
    FEW_USERS = 8

cdef object GETITEM_SCHEMA = Schema(("container", "index"))
# An unknown function that a replacement calls is taken to do no more than the pattern did.
cdef EffectBits VOUCHED = EffectBits(Effect(stays=True))


@cython.final
cdef class Kind:
    """What the nodes with one op and target have in common."""


@cython.final
cdef class Facts:
    """The facts about a sorted graph."""

    def __cinit__(self, graph, language):
        cdef Effects effects = read_effects(graph, language.dialect)
        cdef Flow flow = effects.flow
        cdef Py_ssize_t i
        weights = [
            flow.nodes[i]
            for i in range(flow.size)
            if flow.ops[i] == PLACEHOLDER and language.is_constant(flow.nodes[i])
        ]
        cdef AliasSets aliases = AliasSets(effects, weights)
        self.graph, self.language, self.host = graph, language, flow.host
        # The snapshot is not used again, so its tables can grow here.
        self.slots, self.nodes, self.first_new = flow.positions, flow.nodes, flow.size
        self.effects, self.flags = effects.rules, effects.flags
        self.kinds, self.known_kinds = [], {}
        self.marks, self.order = Ints(flow.size), Ints(flow.size)
        self.barriers, self.modes = Ints(flow.size), Ints(flow.size)
        for node in weights:
            self.marks.at[slot_of(self, node)] = IS_CONSTANT
        self.read_nodes(aliases)
        self.read_groups(aliases)

    cdef int read_nodes(self, AliasSets aliases) except -1:
        cdef Flow flow = aliases.flow
        cdef Py_ssize_t i, k, number, barriers = 0, modes = 0
        cdef list kinds = [None] * len(aliases.effects.kind_rules)
        cdef bint constant
        for i in range(flow.size):
            PyErr_CheckSignals()
            self.order.at[i], self.barriers.at[i], self.modes.at[i] = i, barriers, modes
            kind, constant = None, self.marks.at[i]
            if flow.ops[i] == GET_ATTR:
                constant = self.language.is_constant(flow.nodes[i])
            elif flow.ops[i] not in (PLACEHOLDER, OUTPUT):
                number = aliases.effects.kinds.at[i]
                kind = kinds[number]
                if kind is None:
                    kind = kinds[number] = self.kind_for(flow.nodes[i].op, flow.targets[i])
                constant = flow.ops[i] in (CALL_FUNCTION, CALL_METHOD)
                for k in range(flow.input_start[i], flow.input_start[i + 1]):
                    constant &= self.marks.at[flow.inputs[k]] & IS_CONSTANT
            if flow.ops[i] != PLACEHOLDER and self.flags.at[i] & NEVER_CONSTANT:
                constant = False
            if is_written(aliases, i) or aliases.marks.at[i] & HAS_MUTABLE_LITERAL:
                constant = False
            self.kinds.append(kind)
            self.marks.at[i] = IS_CONSTANT if constant else 0
            if self.flags.at[i] & BARRIER:
                self.marks.at[i] |= IS_BARRIER
                barriers += 1
                modes += self.flags.at[i] & SETS_MODE != 0
        return 0

    cdef int read_groups(self, AliasSets aliases) except -1:
        cdef Flow flow = aliases.flow
        cdef Py_ssize_t i, group, last_outside_write = -1
        cdef list outputs = []
        self.groups, self.last_write = Ints(flow.size, -1), Ints(flow.size, -1)
        self.returned, self.outside = Ints(flow.size), Ints(flow.size)
        for i in range(flow.size):
            group = group_of(aliases, i)
            self.groups.at[i] = -1 if group == i else group
            self.last_write.at[group] = aliases.last_write.at[group]
            self.outside.at[group] |= aliases.origins.at[i] != 0
            if aliases.origins.at[i]:
                last_outside_write = max(last_outside_write, aliases.last_write.at[group])
            if flow.ops[i] == OUTPUT and self.language.dialect.outputs_escape:
                self.collect(flow.args[i], outputs)
        for i in outputs:
            self.returned.at[leader(self.groups, i)] += 1
        for i in range(flow.size):
            if self.outside.at[i]:  # An input may be any other memory from outside.
                self.last_write.at[i] = last_outside_write
        return 0

    cdef Kind kind_for(self, op, target):
        key = (op, target) if isinstance(target, str) else id(target)
        cdef Kind kind = self.known_kinds.get(key)
        if kind is None:
            kind = self.known_kinds[key] = Kind()
            kind.op, kind.target = op, target
            if target is getitem:
                kind.keys, kind.schema, kind.has_schema = (getitem,), GETITEM_SCHEMA, True
            else:
                kind.keys = tuple(self.language.keys(op, target))
        return kind

    cdef object schema_of(self, Kind kind):
        if not kind.has_schema:
            kind.schema, kind.has_schema = self.language.schema(kind.op, kind.target), True
        return kind.schema

    cdef EffectBits effect_of(self, Kind kind, node):
        if not kind.has_effect:
            effect = self.language.dialect.target_effect(kind.op, kind.target)
            kind.effect, kind.has_effect = None if effect is None else EffectBits(effect), True
        if kind.effect is None:
            return EffectBits(self.language.dialect.node_effect(node))
        return kind.effect

    cdef Py_ssize_t add(self, node, Py_ssize_t anchor) except -1:
        """Take in a node that was put before the one in slot `anchor`, and return its slot."""
        cdef Py_ssize_t source, slot = len(self.nodes)
        op = node.op
        cdef Kind kind = None if op == "get_attr" else self.kind_for(op, node.target)
        cdef EffectBits effect = None if kind is None else self.effect_of(kind, node)
        if effect is not None and effect.flags & UNKNOWN:
            effect = VOUCHED
        self.slots.append(node)
        self.kinds.append(kind)
        self.effects.append(effect)
        append(self.flags, 0 if effect is None else effect.flags)
        append(self.marks, 0)
        append(self.order, self.order.at[anchor])
        append(self.barriers, self.barriers.at[anchor])
        append(self.modes, self.modes.at[anchor])
        append(self.groups, -1)
        append(self.last_write, -1)
        append(self.returned, 0)
        append(self.outside, kind is None)
        if effect is not None and effect.writes and select(self, slot, effect.writes):
            self.flags.at[slot] |= WRITES
        cdef bint constant = not self.flags.at[slot] & NEVER_CONSTANT
        for source in self.inputs(slot):
            constant &= self.marks.at[source] & IS_CONSTANT
        self.marks.at[slot] = IS_CONSTANT if constant else 0
        return slot

    cdef list aliased(self, Py_ssize_t slot):
        """Return the inputs whose memory a node's result may share. `+` counts as arithmetic."""
        if self.flags.at[slot] & (ALIASES | JOINS) != ALIASES:
            return []
        cdef list found = select(self, slot, (<EffectBits>self.effects[slot]).aliases)
        return [] if found and self.language.is_copy(self.nodes[slot]) else found

    cdef int unite(self, Py_ssize_t first, Py_ssize_t second) except -1:
        first, second = leader(self.groups, first), leader(self.groups, second)
        if first != second:
            self.groups.at[second] = first
            self.last_write.at[first] = max(self.last_write.at[first], self.last_write.at[second])
            self.returned.at[first] += self.returned.at[second]
            self.outside.at[first] |= self.outside.at[second]
        return 0

    cdef bint precedes(self, Py_ssize_t first, Py_ssize_t second) except -1:
        cdef Py_ssize_t order = self.order.at[first]
        if order != self.order.at[second]:
            return order < self.order.at[second]
        while first >= 0 and self.order.at[first] == order:
            first = slot_of(self, self.nodes[first].next)
            if first == second:
                return True
        return False

    cdef list inputs(self, Py_ssize_t slot):
        """An input that is passed twice may be listed twice."""
        cdef list sources = []
        if self.host is None:
            sources += self.nodes[slot].all_input_nodes
        else:
            visit_inputs(self.host, as_node(self.host, self.nodes[slot]), note_input, sources)
        return [slot_of(self, source) for source in sources if slot_of(self, source) >= 0]

    cdef list users(self, Py_ssize_t slot):
        """A user that is not in the graph is -1."""
        node = self.nodes[slot]
        users = node.users if self.host is None else user_list(self.host, as_node(self.host, node))
        return [slot_of(self, user) for user in users]

    cdef Py_ssize_t count_users(self, Py_ssize_t slot) except -1:
        if self.host is None:
            return len(self.nodes[slot].users)
        return user_count(self.host, as_node(self.host, self.nodes[slot]))

    cdef bint is_idle(self, Py_ssize_t slot) except -1:
        """Whether a node does not count as a use: a proved check, or an output nobody reads."""
        if slot < 0 or self.kinds[slot] is None:
            return False
        if self.flags.at[slot] & CHECKS:
            return not self.count_users(slot) and self.language.is_proved(self.nodes[slot])
        if (<Kind>self.kinds[slot]).target is not getitem or self.flags.at[slot] & IMPURE:
            return False
        return self.count_users(slot) <= FEW_USERS and self.is_unused(slot)

    cdef bint is_unused(self, Py_ssize_t slot) except -1:
        return not self.count_users(slot) or all([self.is_idle(user) for user in self.users(slot)])

    cdef int erase(self, Py_ssize_t slot) except -1:
        """Erase a node, and before it its users, which are idle."""
        if self.count_users(slot):
            for user in self.users(slot):
                if user >= 0:
                    self.erase(user)
        if not self.marks.at[slot] & IS_ERASED:
            self.graph.erase_node(self.nodes[slot])
            self.marks.at[slot] |= IS_ERASED
        return 0

    cdef int erase_unused(self, list candidates, set replaced) except -1:
        """Erase the unused candidates, and so on through their inputs.

        Only pure nodes go, and those in `replaced`.
        """
        cdef Py_ssize_t slot, count
        while candidates:
            slot = candidates.pop()
            if self.marks.at[slot] & IS_ERASED:
                continue
            if self.flags.at[slot] & IMPURE and slot not in replaced:
                continue
            count = self.count_users(slot)
            if count > FEW_USERS and not (slot in replaced or self.flags.at[slot] & CONTAINER):
                continue
            if self.is_unused(slot) and (
                slot in replaced or not self.language.is_pinned(self.nodes[slot])
            ):
                candidates += self.inputs(slot)
                self.erase(slot)
        return 0

    cdef int collect(self, argument, list found) except -1:
        """Append the slots of the nodes in an argument."""
        cdef Py_ssize_t slot = slot_of(self, argument)
        if slot >= 0:
            found.append(slot)
        elif isinstance(argument, (tuple, list, dict)):
            for item in argument.values() if isinstance(argument, dict) else argument:
                self.collect(item, found)
        return 0


def survey(graph, language):
    """Return the nodes that rules take to be constant, and those that run under a mode."""
    cdef Facts facts = Facts(graph, language)
    cdef Py_ssize_t slot
    return (
        {node for slot, node in enumerate(facts.nodes) if facts.marks.at[slot] & IS_CONSTANT},
        {node for slot, node in enumerate(facts.nodes) if facts.flags.at[slot] & IN_REGION},
    )


cdef int note_input(Host host, sources, source) except -1:
    (<list>sources).append(source)
    return 0


cdef Effects read_effects(graph, dialect):
    """Return effects in which no weight is foldable that the graph's unknown calls could change."""
    cdef Effects effects = Effects(graph, dialect, dialect.pure)
    cdef Flow flow = effects.flow
    cdef Py_ssize_t i
    if dialect.exclude_hidden_writes(
        [flow.nodes[i] for i in range(flow.size) if flow.ops[i] == GET_ATTR]
    ):
        return Effects(graph, dialect, dialect.pure)
    return effects


cdef list select(Facts facts, Py_ssize_t slot, tuple wanted):
    """Return the slots of the nodes in some of a call's arguments, named as in an `Effect`."""
    cdef tuple args = args_of(facts, facts.nodes[slot])
    cdef list found = []
    kwargs = kwargs_of(facts, facts.nodes[slot])
    for key in wanted:
        if key == "*":
            return facts.inputs(slot)
        if type(key) is not int:
            facts.collect(kwargs.get(key), found)
        elif -len(args) <= key < len(args):
            facts.collect(args[key], found)
    return found
