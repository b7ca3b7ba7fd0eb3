"""Constant folding for every dialect: analysis, then evaluation, then a choice of rewrites."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.copier cimport Copier
from fastfx.ir.flow cimport Flow, prefetch_step
from fastfx.ir.ints cimport Ints, append
from fastfx.ir.layout cimport GET_ATTR, OUTPUT, PLACEHOLDER
from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.passes.edits cimport erase_nodes, replace_inputs
from fastfx.analysis.effects cimport (
    IN_REGION, RANDOM, SETS_MODE, STAYS, UNFOLDABLE, UNKNOWN, WRITES, WRITES_STATE, Effects,
    EffectBits,
)
from fastfx.passes.fold.frontier cimport GONE, RUNS, STORED, Frontier
from fastfx.passes.fold.profit cimport decline_unprofitable
from fastfx.passes.fold.propagation cimport CONSTANT, HELD, Propagation, is_leaf
from fastfx.analysis.aliases cimport HAS_MUTABLE_LITERAL, IS_SOURCE, AliasSets, group_of, state_of

import copy

from fastfx.ir.graph import Graph
from fastfx.passes.fold.frontier import SIZE_LIMIT
from fastfx.passes.report import FoldReport

WORK_LIMIT = 64 << 20


@cython.final
cdef class FoldPlan:
    """The constants of a graph of any host, found and evaluated. The graph is left untouched.

    Args:
        skip: Nodes for which this is true stay.
        pure: Targets that the user vouches for, where the dialect does not know them.
        size_limit: The bytes that a stored value may take beyond what its sources pay for.
        work_limit: The bytes that an intermediate may take beyond the order of the weights.
        keep_sources: True if the sources stay in memory anyway. False judges net size.
        net_limit: Whether `size_limit` also bounds what is added beside a weight that must stay.
            Otherwise only a small share of that weight is.
        constant_inputs: Placeholders to treat as sources.
        prune: Whether to drop unused pure nodes that are not constant, too.
        literals_only: Whether to store only what `inline` can write into arguments.
        progress: Called now and then with the numbers of nodes done and to do in all.
        costs: A `Costs`, if the sources will be checked on each call. Folds that would not pay
            for that are declined.

    Attributes:
        nodes: The nodes whose values are stored, in graph order.
        values: What `Dialect.hold` returned for each of them.
        changed: Whether rewriting would change the graph.
        writes_inputs: Whether the graph may write to an argument, which could be a source too.
    """

    cdef readonly list nodes, values
    cdef readonly object report
    cdef readonly bint changed, writes_inputs
    cdef Flow flow
    cdef Propagation found
    cdef Frontier frontier
    cdef Ints fates, stored
    cdef bint applied

    def __cinit__(
        self, graph, dialect, *, skip=None, pure=(), size_limit=SIZE_LIMIT, work_limit=WORK_LIMIT,
        keep_sources=False, constant_inputs=(), prune=True, literals_only=False, progress=None,
        net_limit=False, costs=None,
    ):
        cdef AliasSets storage = AliasSets(Effects(graph, dialect, pure), constant_inputs)
        self.flow, self.writes_inputs = storage.flow, storage.writes_inputs
        with dialect.evaluating():
            self.found = Propagation(
                storage, skip, size_limit, work_limit, literals_only, progress, costs
            )
            self.frontier = Frontier(self.found, keep_sources, prune, net_limit)
            if self.found.costs is not None and decline_unprofitable(self.frontier):
                self.frontier = Frontier(self.found, keep_sources, prune, net_limit)
            self.fates = self.frontier.fates
            self.collect_values()
        if self.values is None:
            raise RuntimeError("the dialect's evaluating() context swallowed an exception")
        self.report = self.make_report()

    def oversized(self):
        """Return the bytes of each value that a larger size limit would store, by its node."""
        return {
            self.flow.nodes[i]: size
            for i, size in self.found.oversized.items()
            if self.fates.at[i] == RUNS
        }

    def sources(self):
        """Return the get_attr, call_module and placeholder nodes that the folded nodes read."""
        cdef Ints inside = self.frontier.constant_part(), marks = self.found.storage.marks
        cdef Py_ssize_t i
        return [
            self.flow.nodes[i]
            for i in range(self.flow.size)
            if inside.at[i] and marks.at[i] & IS_SOURCE
        ]

    def copied_sources(self):
        """Return those of `sources` whose contents were read. The rest were only viewed."""
        cdef Ints read = self.found.sources_read(self.frontier.constant_part())
        cdef Py_ssize_t i
        return [self.flow.nodes[i] for i in range(self.flow.size) if read.at[i]]

    def constant_graph(self):
        """Return a new graph from the constant placeholders, in order, to the tuple of values."""
        cdef Ints inside = self.frontier.constant_part()
        cdef Copier copier = Copier(self.flow, Graph())
        cdef Py_ssize_t i
        for i in range(self.flow.size):
            is_input = self.flow.ops[i] == PLACEHOLDER
            if inside.at[i] or is_input and self.found.storage.marks.at[i] & IS_SOURCE:
                copier.take(i)
        copier.graph.output(self.flow.substitute(tuple(self.nodes), copier.copies))
        return copier.graph

    def remaining_graph(self, targets):
        """Return a new per-call graph, with a get_attr of `targets[i]` in place of `nodes[i]`."""
        cdef Copier copier = Copier(self.flow, Graph())
        cdef Py_ssize_t i
        names = iter(self.check_targets(targets))
        cdef bint bulk = begin_bulk()
        try:
            for i in range(self.flow.size):
                prefetch_step(self.flow, i)
                if self.fates.at[i] == RUNS:
                    copier.take(i)
                elif self.fates.at[i] == STORED:
                    copier.add(i, "get_attr", next(names), None, None)
        finally:
            end_bulk(bulk)
        copier.graph._codegen = copy.copy(self.flow.graph._codegen)
        return copier.graph

    def apply(self, targets):
        """Make that change in place: each of `nodes` becomes a get_attr itself. Return them."""
        targets = self.check_targets(targets)
        self.applied = True
        for node, target in zip(self.nodes, targets):
            PyErr_CheckSignals()
            try:
                turn_into_attribute(node, target)
            except BaseException:
                # Ctrl-C can land inside torch's setters, and half of the change is no valid node.
                turn_into_attribute(node, target)
                raise
        erase_nodes(self.flow.graph, self.nodes_with((GONE,)))
        return list(self.nodes)

    def inline(self):
        """Make the change in place by writing each value into its users' arguments."""
        cdef Py_ssize_t i
        cdef list stand_ins = list(self.flow.nodes)
        self.check_targets([""] * self.stored.size)
        self.applied = True
        for i in range(self.stored.size):
            stand_ins[self.stored.at[i]] = self.values[i]
        for i in range(self.flow.size):
            if self.fates.at[i] == RUNS:
                replace_inputs(self.flow, i, stand_ins)
        erase_nodes(self.flow.graph, self.nodes_with((GONE, STORED)))

    cdef list nodes_with(self, tuple fates):
        cdef Py_ssize_t i
        return [self.flow.nodes[i] for i in range(self.flow.size) if self.fates.at[i] in fates]

    cdef list check_targets(self, targets):
        cdef list names = list(targets)
        if self.applied:
            raise RuntimeError("this folding has been applied to its graph already")
        if len(names) != self.stored.size or not all([isinstance(name, str) for name in names]):
            raise ValueError(f"expected {self.stored.size} attribute names, one for each value")
        return names

    cdef int collect_values(self) except -1:
        cdef Ints missing = Ints(), owners = self.found.owners, incomplete = Ints(self.flow.size)
        cdef Py_ssize_t i, k
        self.stored = Ints()
        for i in range(self.flow.size):
            self.changed |= self.fates.at[i] != RUNS
            if self.fates.at[i] == STORED:
                append(self.stored, i)
                incomplete.at[owners.at[i]] |= not self.found.states.at[i] & HELD
            else:
                self.found.held[i] = None
        for k in range(self.stored.size):
            # Views of one value are made again together, so that they still share its memory.
            if incomplete.at[owners.at[self.stored.at[k]]]:
                append(missing, self.stored.at[k])
        if missing.size:
            self.found.replay(missing)
        self.nodes = [self.flow.nodes[self.stored.at[i]] for i in range(self.stored.size)]
        self.values = [self.found.held[self.stored.at[i]] for i in range(self.stored.size)]
        self.found.held = self.found.values = None
        return 0

    cdef object make_report(self):
        cdef Py_ssize_t i
        cdef list folded = [], pruned = []
        cdef dict left = {}
        for i in range(self.flow.size):
            if self.fates.at[i] == RUNS:
                if looks_constant(self.found, i):
                    left[self.flow.nodes[i].name] = reason_for(self.found, i)
            elif not is_leaf(self.flow, i):
                names = folded if self.found.states.at[i] & CONSTANT else pruned
                names.append(self.flow.nodes[i].name)
        return FoldReport(
            folded=tuple(folded),
            stored=tuple([node.name for node in self.nodes]),
            pruned=tuple(pruned),
            bytes_added=self.frontier.bytes_added,
            bytes_freed=self.frontier.bytes_freed,
            left=left,
        )


cdef int turn_into_attribute(node, target) except -1:
    node.args = ()
    if node.kwargs:
        node.kwargs = {}
    node.op = "get_attr"
    node.target = target
    return 0


cdef bint looks_constant(Propagation found, Py_ssize_t i) noexcept:
    """Whether a reader of the graph would expect a node that stays to have been folded."""
    cdef Flow flow = found.flow
    cdef Py_ssize_t k
    if is_leaf(flow, i):
        return found.storage.marks.at[i] & IS_SOURCE and not found.states.at[i] & CONSTANT
    if flow.ops[i] == OUTPUT:
        return False
    for k in range(flow.input_start[i], flow.input_start[i + 1]):
        if not found.states.at[flow.inputs[k]] & CONSTANT:
            return found.states.at[i] & CONSTANT != 0
    return True


cdef object reason_for(Propagation found, Py_ssize_t i):
    cdef Py_ssize_t flags = found.effects.flags.at[i]
    if i in found.reasons:
        return found.reasons[i]
    if flags & UNFOLDABLE:
        return (<EffectBits>found.effects.rules[i]).effect.unfoldable
    if found.flow.ops[i] in (GET_ATTR, PLACEHOLDER):
        return "it may be changed in place" + by_whom(found, i)
    if flags & UNKNOWN:
        return "it is not known to be pure"
    if flags & RANDOM:
        return "it draws random numbers"
    if flags & WRITES_STATE:
        return "it changes its module's state"
    if flags & (STAYS | SETS_MODE):
        return "it has a side effect"
    if flags & IN_REGION:
        return "it runs under a mode that the graph sets"
    if found.storage.marks.at[i] & HAS_MUTABLE_LITERAL:
        return "one of its arguments is an object that can be changed"
    if flags & WRITES:
        return "it writes to a value that each call needs afresh"
    return "it makes or reads a value that may be changed in place" + by_whom(found, i)


cdef str by_whom(Propagation found, Py_ssize_t i):
    """Name the last node that writes to a node's value or state, as the end of a reason."""
    cdef AliasSets storage = found.storage
    cdef Py_ssize_t writer = storage.last_write.at[group_of(storage, state_of(storage, i))]
    writer = max(writer, storage.last_write.at[group_of(storage, i)])
    if not 0 <= writer < found.flow.size:
        return ""
    doubt = ", which is not known to be pure" if found.effects.flags.at[writer] & UNKNOWN else ""
    return f" by '{found.flow.nodes[writer].name}'{doubt}"
