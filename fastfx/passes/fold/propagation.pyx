"""Constant propagation: one sweep in graph order that evaluates whatever can be.

A value is dropped after its last use. It is held only if a node that stays seems to need it; the
few that turn out to be needed as well are computed again by `replay`.

A temporary that is written in place takes part like any other value, in order, until a write to it
is not constant. After that, reads of its alias set are not constant.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject_CallObject

from fastfx.ir.arguments cimport is_scalar
from fastfx.ir.ints cimport Ints, append, leader, pop
from fastfx.ir.layout cimport CALL_MODULE, PLACEHOLDER
from fastfx.analysis.effects cimport (
    CHECKS, GROWS, IMPURE, IN_REGION, UNFOLDABLE, WRITES, Effects,
)
from fastfx.analysis.aliases cimport (
    ESCAPES, HAS_MUTABLE_LITERAL, IS_SOURCE, AliasSets, group_of, is_written, state_of,
)

from operator import getitem, pow as power

from fastfx.analysis.dialect import Dialect

cdef enum:
    # Progress is reported after this many nodes, or after a value of this many bytes.
    PROGRESS_NODES = 256
    PROGRESS_BYTES = 1 << 20
    # An intermediate may be this many times the largest weight: cast up, or joined to others.
    WEIGHT_GROWTH = 4

# Sizes are capped at this, so that sums over millions of them cannot overflow.
cdef object MAX_BYTES = 1 << 40


@cython.final
cdef class Propagation:
    """Which nodes are constant, how large their values are, and the values likely to be stored."""

    def __cinit__(
        self, AliasSets storage not None, skip, size_limit, work_limit, literals_only, progress,
        costs,
    ):
        cdef Py_ssize_t size = storage.flow.size
        self.storage, self.effects, self.flow = storage, storage.effects, storage.flow
        self.dialect, self.progress = storage.effects.dialect, progress
        self.size_limit = byte_count(size_limit)
        self.work_limit = max(self.size_limit, byte_count(work_limit))
        self.observes = type(self.dialect).observe is not Dialect.observe
        self.refuses = type(self.dialect).refusal is not Dialect.refusal
        self.outputs_escape, self.literals_only = self.dialect.outputs_escape, literals_only
        self.states, self.sizes, self.owners = Ints(size), Ints(size), Ints(size)
        self.waiting, self.varies = Ints(size), Ints(storage.groups.size)
        self.values, self.held = [None] * size, [None] * size
        self.functions = [None] * len(self.effects.kind_rules)
        self.reasons, self.oversized = {}, {}
        cdef Py_ssize_t total = self.find_candidates(skip)
        if costs is not None:
            self.price_sources(costs)
        self.sweep(total)

    cdef Py_ssize_t find_candidates(self, skip) except -1:
        """Mark the nodes that may prove constant, and return how many there are."""
        cdef Py_ssize_t i, k, total = 0
        cdef Py_ssize_t* states = self.states.at
        for i in range(self.flow.size):
            self.owners.at[i] = i
            if self.may_be_constant(i):
                if skip is not None and skip(self.flow.nodes[i]):
                    states[i] = PINNED
                    self.reasons[i] = "it is skipped on request"
                else:
                    states[i] = CANDIDATE
                    total += 1
            for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
                if states[i] & CANDIDATE:
                    self.waiting.at[self.flow.inputs[k]] += 1
                else:
                    states[self.flow.inputs[k]] |= WANTED
        return total

    cdef int price_sources(self, costs) except -1:
        """Ask what each source costs to check. If none costs anything, no call is priced."""
        cdef Py_ssize_t i
        self.check_costs, self.work = Ints(self.flow.size), Ints(self.flow.size)
        for i in range(self.flow.size):
            if self.states.at[i] & CANDIDATE and self.storage.marks.at[i] & IS_SOURCE:
                self.check_costs.at[i] = byte_count(costs.of_check(self.flow.nodes[i]))
                if self.check_costs.at[i]:
                    self.costs = costs
        return 0

    cdef bint may_be_constant(self, Py_ssize_t i) noexcept:
        cdef AliasSets storage = self.storage
        cdef Py_ssize_t k, flags = self.effects.flags.at[i]
        if self.flow.ops[i] == PLACEHOLDER:
            return storage.marks.at[i] & IS_SOURCE and not is_written(storage, i)
        if flags & (IMPURE & ~(CHECKS | WRITES) | UNFOLDABLE | IN_REGION):
            return False
        if storage.marks.at[i] & HAS_MUTABLE_LITERAL:
            return False
        if storage.written.size and (
            outlives_write(storage, i) or outlives_write(storage, state_of(storage, i))
        ):
            return False
        for k in range(storage.write_start.at[i], storage.write_start.at[i + 1]):
            if outlives_write(storage, storage.written.at[k]):
                return False
        for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
            if not self.states.at[self.flow.inputs[k]] & CANDIDATE:
                return False
        return True

    cdef int sweep(self, Py_ssize_t total) except -1:
        cdef Py_ssize_t i, k, done = 0
        cdef AliasSets storage = self.storage
        for i in range(self.flow.size):
            if self.states.at[i] & CANDIDATE:
                PyErr_CheckSignals()
                self.visit(i)
                done += 1
                if self.progress is not None and (
                    done % PROGRESS_NODES == 0 or done == total or self.sizes.at[i] > PROGRESS_BYTES
                ):
                    self.progress(done, total)
            if not self.states.at[i] & CONSTANT:
                for k in range(storage.write_start.at[i], storage.write_start.at[i + 1]):
                    self.varies.at[group_of(storage, storage.written.at[k])] = True
        return 0

    cdef int visit(self, Py_ssize_t i) except -1:
        cdef bint constant = False
        if is_leaf(self.flow, i):
            self.states.at[i] |= CONSTANT
            return 0
        try:
            if self.reads_constants(i):
                constant = self.load_inputs(i) and self.evaluate(i)
        except Exception as error:
            self.states.at[i] |= PINNED
            self.reasons[i] = self.dialect.explain(error)
        if constant:
            self.states.at[i] |= CONSTANT
            if self.observes:
                self.dialect.observe(self.flow.nodes[i], self.values[i])
        return self.finish(i)

    cdef bint reads_constants(self, Py_ssize_t i) noexcept:
        cdef Py_ssize_t k, source
        for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
            source = self.flow.inputs[k]
            if not self.states.at[source] & CONSTANT:
                return False
            if self.varies.at[group_of(self.storage, source)]:
                return False
        return True

    cdef bint load_inputs(self, Py_ssize_t i) except -1:
        cdef Py_ssize_t k, source
        for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
            source = self.flow.inputs[k]
            if is_leaf(self.flow, source) and not self.states.at[source] & LOADED:
                try:
                    self.values[source] = self.dialect.load(self.flow.nodes[source])
                except Exception as error:
                    self.states.at[source] &= ~CONSTANT
                    self.reasons[source] = self.dialect.explain(error)
                    return False
                self.states.at[source] |= LOADED
        return True

    cdef bint evaluate(self, Py_ssize_t i) except -1:
        args, kwargs = self.arguments_of(i)
        if self.effects.flags.at[i] & GROWS:
            estimate = self.dialect.estimate(self.flow.nodes[i], args, kwargs or {})
            if estimate is not None and self.is_hopeless(i, estimate):
                return False
        value = self.call(i, args, kwargs)
        if self.costs is not None:
            work = self.costs.of_call(self.flow.nodes[i], args, kwargs or {}, value)
            self.states.at[i] |= METADATA if work is None else 0
            self.work.at[i] = byte_count(work or 0)
        return self.measure(i, value)

    cdef tuple arguments_of(self, Py_ssize_t i):
        """Return the node's args and its kwargs, or None for those, with values for nodes."""
        kwargs = self.flow.kwargs[i]
        return (
            self.flow.substitute(self.flow.args[i], self.values),
            self.flow.substitute(kwargs, self.values) if kwargs else None,
        )

    cdef object call(self, Py_ssize_t i, tuple args, kwargs):
        cdef Py_ssize_t kind = self.effects.kinds.at[i]
        function = self.functions[kind]
        if function is None:
            function = self.dialect.function(self.flow.nodes[i].op, self.flow.targets[i])
            self.functions[kind] = function
        return PyObject_CallObject(function, args) if kwargs is None else function(*args, **kwargs)

    cdef bint is_hopeless(self, Py_ssize_t i, size) except -1:
        """Whether a value of this size can neither be stored nor serve to compute one that is."""
        if size <= self.size_limit:
            return False
        self.source_weights()
        cdef Py_ssize_t room = self.size_limit + self.total_weight
        if self.waiting.at[i]:
            room = max(room, self.work_limit + WEIGHT_GROWTH * self.largest_weight)
        if size > room:
            self.reasons[i], self.oversized[i] = too_large(size), size
        return size > room

    cdef bint measure(self, Py_ssize_t i, value) except -1:
        """Record a node's value, its size, and whether it may be stored."""
        cdef AliasSets storage = self.storage
        cdef Py_ssize_t k, base
        for k in range(storage.alias_start.at[i], storage.alias_start.at[i + 1]):
            base = storage.aliased.at[k]
            if self.states.at[base] & UNSIZED:
                continue
            if self.dialect.is_view(value, part_of(self.values[base], self.flow, i)):
                self.owners.at[i], self.sizes.at[i] = self.owners.at[base], self.sizes.at[base]
                break
        if self.owners.at[i] == i:
            size = self.dialect.size(value)
            if size is None:
                self.states.at[i] |= UNSTORABLE | UNSIZED
                self.reasons[i] = f"a value of type {type(value).__name__} cannot be stored"
            elif self.is_hopeless(i, size):
                return False
            else:
                self.sizes.at[i] = byte_count(size)
        if self.refuses and (refusal := self.dialect.refusal(value)) is not None:
            self.states.at[i] |= UNSTORABLE
            self.reasons[i] = refusal
        if self.outputs_escape and storage.marks.at[i] & ESCAPES:
            if not is_frozen(self.effects, value):
                self.states.at[i] |= UNSTORABLE
                self.reasons[i] = "the caller gets it, and may change it"
        if self.literals_only and (not is_literal(value) or needs_name(self.flow.nodes[i], value)):
            self.states.at[i] |= UNSTORABLE
            self.reasons[i] = "the graph has no module to hold it"
        self.values[i] = value
        return True

    cdef int finish(self, Py_ssize_t i) except -1:
        """Let go of the values that no later candidate reads."""
        cdef Py_ssize_t k, source, state = self.states.at[i]
        cdef bint may_run = (
            not state & CONSTANT
            or state & UNSTORABLE and (state & WANTED or self.storage.marks.at[i] & ESCAPES)
            or is_written(self.storage, i)
        )
        for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
            source = self.flow.inputs[k]
            if may_run:
                self.states.at[source] |= WANTED
            self.waiting.at[source] -= 1
            if not self.waiting.at[source]:
                self.release(source)
        if not self.waiting.at[i]:
            self.release(i)
        return 0

    cdef int release(self, Py_ssize_t i) except -1:
        cdef Py_ssize_t size = self.sizes.at[i], owner = self.owners.at[i]
        cdef bint keep = self.states.at[i] & (CONSTANT | WANTED | UNSTORABLE) == CONSTANT | WANTED
        if keep and size > self.size_limit and not self.states.at[owner] & AFFORDED:
            # More than the weights could ever pay for would only fill the memory.
            keep = self.large_bytes_held + size <= self.size_limit + self.total_weight
            self.large_bytes_held += keep * size
            self.states.at[owner] |= keep * AFFORDED
        if keep and not is_leaf(self.flow, i):
            self.hold(i)
        self.values[i] = None
        self.states.at[i] &= ~LOADED
        return 0

    cdef int hold(self, Py_ssize_t i) except -1:
        self.held[i] = self.dialect.hold(self.flow.nodes[i], self.values[i])
        self.states.at[i] |= HELD
        return 0

    cdef Ints source_weights(self):
        """Return the bytes of each set of tied sources, at the position of its leader."""
        cdef Py_ssize_t i, first
        cdef Ints weights, tied
        if self.weights is not None:
            return self.weights
        weights, tied = Ints(self.flow.size), self.storage.tied_sources()
        for i in range(self.flow.size):
            if self.storage.marks.at[i] & IS_SOURCE:
                first = leader(tied, i)
                size = byte_count(self.dialect.source_size(self.flow.nodes[i]))
                weights.at[first] = max(weights.at[first], size)
        for i in range(self.flow.size):
            self.total_weight += weights.at[i]
            self.largest_weight = max(self.largest_weight, weights.at[i])
        self.weights = weights
        return weights

    cdef Ints cone(self, Ints roots):
        """Mark, by position, the constants that must run to compute those listed in `roots`."""
        cdef AliasSets storage = self.storage
        cdef Ints inside = Ints(self.flow.size), stack = Ints()
        cdef Ints group_seen = Ints(self.varies.size)
        cdef Py_ssize_t i, k, group
        for k in range(roots.size):
            append(stack, roots.at[k])
        while stack.size:
            i = pop(stack)
            if inside.at[i] or not self.states.at[i] & CONSTANT:
                continue
            inside.at[i] = True
            for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
                append(stack, self.flow.inputs[k])
            group = group_of(storage, i)
            if not group_seen.at[group]:
                group_seen.at[group] = True
                storage.list_writers(group, stack)
        return inside

    cdef Ints sources_read(self, Ints inside):
        """Mark the sources whose elements the marked nodes read, as a view of one does not."""
        cdef Ints read = Ints(self.flow.size)
        cdef Py_ssize_t i, k, owner
        for i in range(self.flow.size):
            if inside.at[i] and not self.states.at[i] & METADATA:
                read.at[i] = self.flow.ops[i] == CALL_MODULE
                for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
                    owner = self.owners.at[self.flow.inputs[k]]
                    read.at[owner] |= owner != self.owners.at[i] and is_leaf(self.flow, owner)
        return read

    cdef int replay(self, Ints missing) except -1:
        """Compute and hold the listed constants, which the sweep did not hold."""
        cdef Ints inside = self.cone(missing), last_use = Ints(self.flow.size, -1)
        cdef Py_ssize_t i, k, source
        for k in range(missing.size):
            inside.at[missing.at[k]] |= HELD
        for i in range(self.flow.size):
            if inside.at[i]:
                for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
                    last_use.at[self.flow.inputs[k]] = i
        for i in range(self.flow.size):
            if not inside.at[i] or is_leaf(self.flow, i):
                continue
            PyErr_CheckSignals()
            if self.load_inputs(i):
                args, kwargs = self.arguments_of(i)
                self.values[i] = self.call(i, args, kwargs)
                args = kwargs = None
            else:
                raise RuntimeError(f"an input of {self.flow.nodes[i]} could be loaded only once")
            if inside.at[i] & HELD:
                self.hold(i)
            for k in range(self.flow.input_start[i], self.flow.input_start[i + 1]):
                source = self.flow.inputs[k]
                if last_use.at[source] == i:
                    self.values[source] = None
            if last_use.at[i] < 0:
                self.values[i] = None
        return 0


cdef inline bint outlives_write(AliasSets storage, Py_ssize_t place) noexcept:
    """Whether a place is written, and is more than a temporary of one call."""
    return is_written(storage, place) and storage.origins.at[group_of(storage, place)] != 0


cdef object part_of(base, Flow flow, Py_ssize_t i):
    """Return `base`, cut down to the one item that node `i` picks, if it is a list or tuple.

    Comparing each item with the whole of a long list would take quadratic time.
    """
    cdef tuple args = flow.args[i]
    if type(base) in (tuple, list) and flow.targets[i] is getitem and type(args[-1]) is int:
        return type(base)([base[args[-1]]])
    return base


cdef bint is_frozen(Effects effects, value) except -1:
    """Whether a value cannot be changed by whoever gets it."""
    if not isinstance(value, tuple):
        return effects.is_immutable(value)
    return all([not isinstance(item, tuple) and effects.is_immutable(item) for item in value])


cdef bint is_literal(value) except -1:
    """Whether any code generator can write a value out exactly."""
    if type(value) is tuple:
        return all([type(item) is not tuple and is_literal(item) for item in value])
    return is_scalar(value) and value == value


cdef bint needs_name(node, value) except -1:
    """Whether a use would misread a number, as in torch.fx's `-2 ** x` and `2.bit_length()`."""
    if not isinstance(value, (int, float, complex)):
        return False
    for user in node.users:
        if user.args and user.args[0] is node:
            if user.op == "call_method" or user.target is getattr or user.target is power:
                return True
    return False


cdef Py_ssize_t byte_count(size) except -1:
    if not size >= 0:
        raise ValueError(f"a size must be a number of bytes, not {size!r}")
    return int(min(size, MAX_BYTES))


cdef str too_large(size):
    return f"storing it would add {size:,} bytes, which is over the size limit"
