"""What each node of a graph may do, asked of a dialect once and kept as bits."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.arguments cimport is_scalar
from fastfx.ir.flow cimport Flow, position, prefetch_arguments
from fastfx.ir.ints cimport Ints, append
from fastfx.ir.layout cimport CALL_FUNCTION, CALL_METHOD, CALL_MODULE, GET_ATTR
from fastfx.ir.positions cimport Positions, position_in

from fastfx.errors import GraphError
from fastfx.analysis.dialect import ALL, Effect, Mode


@cython.final
cdef class EffectBits:
    """An `Effect` in the form that typed loops read."""

    def __cinit__(self, effect):
        if not isinstance(effect, Effect):
            raise TypeError(f"a dialect must answer with an Effect, not {effect!r}")
        self.effect = effect
        self.aliases = tuple(ALL if effect.unknown else effect.aliases)
        self.writes = tuple(ALL if effect.unknown else effect.writes)
        self.flags = (
            ALIASES * bool(self.aliases)
            | WRITES_STATE * bool(effect.writes_state)
            | RANDOM * bool(effect.random)
            | STAYS * bool(effect.stays)
            | CHECKS * bool(effect.checks)
            | UNKNOWN * bool(effect.unknown)
            | SETS_MODE * bool(effect.mode)
            | UNFOLDABLE * (effect.unfoldable is not None)
            | CONTAINER * bool(effect.container)
            | JOINS * bool(effect.joins)
            | GROWS * bool(effect.grows)
        )


cdef EffectBits FIXED = EffectBits(Effect(stays=True))


@cython.final
cdef class Effects:
    """The effect of each node of a sorted graph. `pure` lists targets that the user vouches for."""

    def __cinit__(self, graph, dialect, pure=()):
        cdef Py_ssize_t i
        self.flow = Flow(graph)
        if not self.flow.is_sorted:
            raise GraphError("a node comes before one of its inputs: run sort_topologically first")
        self.dialect, self.pure = dialect, dialect.pure_targets(pure)
        self.rules, self.kind_rules = [], []
        self.flags, self.kinds = Ints(self.flow.size), Ints(self.flow.size, -1)
        self.functions, self.function_kinds = Positions(64), Ints()
        self.named_kinds, self.decoded, self.immutable_types = {}, {}, {}
        for i in range(self.flow.size):
            PyErr_CheckSignals()
            prefetch_arguments(self.flow, i)
            self.read_node(i)
        for node in dialect.pinned_nodes():
            i = position(self.flow, node)
            if i >= 0:
                self.flags.at[i] |= STAYS

    cdef int read_node(self, Py_ssize_t i) except -1:
        cdef EffectBits rule = FIXED
        if self.flow.ops[i] in (GET_ATTR, CALL_FUNCTION, CALL_METHOD, CALL_MODULE):
            self.kinds.at[i] = self.kind_of(i)
            rule = <EffectBits>self.kind_rules[self.kinds.at[i]]
            if rule is None:
                rule = self.decode(self.dialect.node_effect(self.flow.nodes[i]), i)
        self.rules.append(rule)
        self.flags.at[i] = rule.flags
        if rule.writes and self.select(i, rule.writes):
            self.flags.at[i] |= WRITES
        if self.open_regions and self.flow.ops[i] != GET_ATTR:
            self.flags.at[i] |= IN_REGION
        if rule.flags & SETS_MODE:
            self.open_regions += rule.effect.mode == Mode.ENTER
            self.open_regions -= rule.effect.mode == Mode.EXIT and self.open_regions > 0
        return 0

    cdef Py_ssize_t kind_of(self, Py_ssize_t i) except -1:
        """Return the number of a node's target.

        Functions are told apart by identity, so that their own __eq__ never runs.
        """
        cdef Py_ssize_t found
        target = self.flow.targets[i]
        if self.flow.ops[i] != CALL_FUNCTION:
            key = target if self.flow.ops[i] == GET_ATTR else (<int>self.flow.ops[i], target)
            kind = self.named_kinds.get(key)
            if kind is None:
                kind = self.named_kinds[key] = self.new_kind(i)
            return kind
        found = position_in(self.functions, target)
        if found < 0:
            found = self.function_kinds.size
            append(self.function_kinds, self.new_kind(i))
            self.functions.append(target)
        return self.function_kinds.at[found]

    cdef Py_ssize_t new_kind(self, Py_ssize_t i) except -1:
        effect = self.dialect.target_effect(self.flow.nodes[i].op, self.flow.targets[i])
        self.kind_rules.append(None if effect is None else self.decode(effect, i))
        return len(self.kind_rules) - 1

    cdef EffectBits decode(self, effect, Py_ssize_t i):
        rule = self.decoded.get(id(effect))
        if rule is None:
            rule = self.decoded[id(effect)] = EffectBits(effect)
        if (<EffectBits>rule).flags & (UNKNOWN | STAYS) and self.flow.targets[i] in self.pure:
            # The user vouches for no hidden effect, but not that the result is new.
            return EffectBits(Effect(aliases=ALL, writes=(*effect.writes, "out")))
        return <EffectBits>rule

    cdef list select(self, Py_ssize_t i, tuple wanted):
        """Return those of the wanted arguments that node `i` passes, apart from scalars."""
        cdef tuple args = self.flow.args[i]
        cdef list found = []
        kwargs = self.flow.kwargs[i]
        for key in wanted:
            if type(key) is int:
                if -len(args) <= <Py_ssize_t>key < len(args) and not is_scalar(args[key]):
                    found.append(args[key])
            elif key == "*":
                return [arg for arg in (*args, *kwargs.values()) if not is_scalar(arg)]
            elif key in kwargs and not is_scalar(kwargs[key]):
                found.append(kwargs[key])
        return found

    cdef bint is_immutable(self, leaf) except -1:
        """Whether an argument that is neither a node nor a container can never change."""
        if is_scalar(leaf):
            return True
        kind = type(leaf)
        answer = self.immutable_types.get(kind)
        if answer is None:
            answer = kind in (complex, bytes, range) or leaf is Ellipsis
            answer = self.immutable_types[kind] = answer or bool(self.dialect.is_immutable(kind))
        return answer
