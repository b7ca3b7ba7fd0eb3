"""Applying rules until none matches, in sweeps over the graph in its order.

A sweep tries at each node only the rules whose patterns return its operator. It tries new nodes
at once, so that a chain of any length settles in one sweep.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.rewrite.editing cimport Editor
from fastfx.rewrite.facts cimport IS_CONSTANT, IS_ERASED, Facts, Kind, slot_of
from fastfx.rewrite.matcher cimport UNBOUND, Matcher
from fastfx.rewrite.plans cimport Plan
from fastfx.rewrite.safety cimport (
    alias_obstacle, effect_obstacle, find_anchor, match_obstacle, surviving,
)

import reprlib
from collections import Counter
from operator import attrgetter, itemgetter

from fastfx.rewrite.language import NoMatch, RuleError
from fastfx.rewrite.report import RewriteReport
from fastfx.rewrite.rule import as_rules

cdef enum:
    MAX_SWEEPS = 64
    # How many rewrites in a row may follow from one, without using up a node that was there.
    MAX_STREAK = 64
    MISSES_KEPT = 8
    WHOLE_MATCH = 1 << 30  # the score of a miss at which all of the pattern matched


cdef class Rewriter:
    """Applies a list of rules to any number of graphs, and keeps one report for all.

    Args:
        rules: At a node, the first that matches is used.
        exact: Use only the rules that keep every bit.
        describe: Names a node for the report.
    """

    cdef dict rules  # by name, made unique
    cdef set excluded  # the names of the rules that `exact` rules out
    cdef bint exact
    cdef object describe
    cdef object uses
    cdef dict unsettled
    cdef dict findings  # for each graph: the declined matches and near misses of its last sweep

    def __cinit__(self, rules, *, bint exact=False, describe=attrgetter("name")):
        self.exact, self.describe = exact, describe
        self.rules, self.uses, self.unsettled, self.findings = {}, Counter(), {}, {}
        for rule in dict.fromkeys(as_rules(rules)):
            name, number = rule.name, 1
            while name in self.rules:
                number += 1
                name = f"{rule.name} ({number})"
            self.rules[name] = rule
        self.excluded = {name for name, rule in self.rules.items() if exact and not rule.exact}

    def run(self, graph, language, only=None):
        """Rewrite a sorted graph in place until no rule matches, and tell whether any did.

        `only` limits this run to some of the rules.
        """
        cdef list plans = [
            Plan(rule, name, language)
            for name, rule in self.rules.items()
            if name not in self.excluded and (only is None or rule in only)
        ]
        cdef bint began = begin_bulk()
        try:
            with language.opened():
                return bool(plans) and self.settle(graph, language, plans)
        finally:
            end_bulk(began)

    cdef bint settle(self, graph, language, list plans) except -1:
        cdef Sweep sweep = None
        for number in range(MAX_SWEEPS):
            sweep = Sweep(self, plans, Facts(graph, language))
            sweep.run()
            self.uses.update(sweep.uses)
            self.findings[id(graph)] = sweep.declined, sweep.misses
            if not sweep.uses:
                return number > 0
        self.unsettled.update(dict.fromkeys(sweep.uses))
        return True

    @property
    def report(self):
        """What the runs so far have done."""
        declined, near_misses = {}, {}
        for reasons, misses in self.findings.values():
            declined.update(reasons)
            for name, found in misses.items():
                near_misses.setdefault(name, {}).update([miss[1:] for miss in found])
        for name in sorted(self.excluded):
            near_misses[name] = {"any node": "exact=True runs only the rules that are marked exact"}
        return RewriteReport(dict(self.uses), declined, near_misses, tuple(self.unsettled))


cdef inline bint shares(set wanted, tuple keys) except -1:
    return wanted is not None and not wanted.isdisjoint(keys)


@cython.final
@cython.internal
cdef class Sweep(Matcher):
    """One pass over a graph."""

    cdef Rewriter rewriter
    cdef list plans
    cdef Editor editor
    cdef dict uses, declined
    cdef dict misses  # by rule: the best (score, node, reason), best first
    cdef list pending  # new nodes that are yet to be tried, last first
    cdef list streak  # the rules used since a node that was there at the start was last used up

    def __cinit__(self, Rewriter rewriter not None, list plans not None, Facts facts not None):
        self.rewriter, self.plans, self.facts = rewriter, plans, facts
        self.editor = Editor(facts, rewriter.exact)
        self.uses, self.declined, self.misses, self.pending, self.streak = {}, {}, {}, [], []

    cdef int run(self) except -1:
        cdef Py_ssize_t slot
        for slot in range(self.facts.first_new):
            PyErr_CheckSignals()
            self.visit(slot)
            while self.pending:
                self.visit(self.pending.pop())
        self.editor.op = None  # Break a cycle that would keep the facts until a collection.
        return 0

    cdef int visit(self, Py_ssize_t slot) except -1:
        cdef Kind kind = <Kind>self.facts.kinds[slot]
        if kind is None or self.facts.marks.at[slot] & IS_ERASED:
            return 0
        if kind.plans is None:
            kind.plans = [p for p in self.plans if shares((<Plan>p).root_keys, kind.keys)]
        if not kind.plans or not self.facts.count_users(slot):
            return 0
        if self.facts.marks.at[slot] & IS_CONSTANT:
            if self.facts.language.awaits_fold(self.facts.nodes[slot]):
                return 0
        cdef Plan plan
        cdef list inputs = self.facts.inputs(slot)
        for plan in kind.plans:
            if plan.name in self.rewriter.unsettled or self.is_hopeless(plan, inputs):
                continue
            if self.search(plan, slot):
                return self.note_use()
            self.note_miss(slot)
        return 0

    cdef bint is_hopeless(self, Plan plan, list inputs) except -1:
        """Whether a rule can match only its root, with no room to report so slight a miss."""
        cdef Py_ssize_t slot
        cdef Kind kind
        if plan.input_keys is None or len(self.misses.get(plan.name, ())) < MISSES_KEPT:
            return False
        for slot in inputs:
            kind = <Kind>self.facts.kinds[slot]
            if kind is None:
                continue
            if kind.feeds is None:
                kind.feeds = {p for p in self.plans if shares((<Plan>p).input_keys, kind.keys)}
            if plan in kind.feeds:
                return False
        return True

    cdef bint accept(self) except -1:
        cdef set calls = set(self.calls), staying = surviving(self.facts, calls, self.results)
        if staying and self.plan.rule.shared is not True:
            shared = [self.bindings[self.plan.places[name]] for name in self.plan.rule.shared]
            if used := staying.difference([slot_of(self.facts, node) for node in shared]):
                return self.refuse("{} has another use", self.facts.nodes[min(used)])
        cdef tuple obstacle = match_obstacle(self.facts, calls)
        if obstacle is not None:
            return self.refuse(obstacle[0], obstacle[1])
        self.editor.results = self.results
        try:
            return self.rewrite(calls, staying)
        except NoMatch as reason:
            name = self.rewriter.describe(self.facts.nodes[self.results[0]])
            self.declined.setdefault(name, f"{self.plan.name}: {reason}")
            return self.refuse("{}", str(reason))
        except Exception as error:
            name = self.rewriter.describe(self.facts.nodes[self.results[0]])
            cause = error if isinstance(error, RuleError) else f"{type(error).__name__}: {error}"
            raise RuleError(f"the rule {self.plan.name} failed at {name}: {cause}") from error
        finally:
            self.editor.undo()

    cdef bint rewrite(self, set calls, set staying) except -1:
        """Carry out a match, if the rule and its replacement allow. The caller undoes the rest."""
        cdef Editor editor = self.editor
        cdef Py_ssize_t anchor = self.results[0]
        cdef tuple obstacle
        rule = self.plan.rule
        if rule.condition is not None and not self.call(rule.condition):
            return self.refuse("the condition does not hold", None)
        if len(self.results) > 1 and (anchor := find_anchor(self.facts, calls, self.results)) < 0:
            return self.refuse("one result is used before the inputs of another are ready", None)
        editor.begin(anchor)
        returned = self.call(rule.replacement)
        if returned is None:
            return self.refuse("the replacement returned None", None)
        cdef list replacements = editor.adapt(returned)
        for slot in editor.added:
            if (obstacle := effect_obstacle(self.facts, slot)) is not None:
                return self.refuse("in the replacement, " + obstacle[0], obstacle[1])
        obstacle = alias_obstacle(
            self.facts, calls - staying, set(editor.added), self.results, replacements
        )
        if obstacle is not None:
            return self.refuse(obstacle[0], obstacle[1])
        editor.commit(calls, replacements)
        return True

    cdef object call(self, callback):
        function, takes_op, names = callback
        cdef dict given = {}
        for name in <tuple>names:
            bound = self.bindings[self.plan.places[name]]
            given[name] = None if bound is UNBOUND else self.editor.wrap(bound)
        return function(self.editor.op, **given) if takes_op else function(**given)

    cdef bint refuse(self, str text, detail) except -1:
        """Note why a whole match is not rewritten, and return False."""
        if self.miss_score < WHOLE_MATCH:
            self.miss_score, self.miss_text, self.miss_details = WHOLE_MATCH, text, (detail,)
        return False

    cdef int note_use(self) except -1:
        cdef Py_ssize_t slot
        name = self.plan.name
        self.uses[name] = self.uses.get(name, 0) + 1
        self.pending += reversed(self.editor.added)
        for slot in self.calls:
            if slot < self.facts.first_new and self.facts.marks.at[slot] & IS_ERASED:
                self.streak.clear()
                return 0
        self.streak.append(name)
        if len(self.streak) == MAX_STREAK:
            self.rewriter.unsettled.update(dict.fromkeys(self.streak[MAX_STREAK // 2:]))
            self.streak.clear()
        return 0

    cdef int note_miss(self, Py_ssize_t slot) except -1:
        cdef list kept = self.misses.get(self.plan.name)
        if kept is None:
            kept = self.misses[self.plan.name] = []
        if self.miss_score < 0 or len(kept) == MISSES_KEPT and self.miss_score <= kept[-1][0]:
            return 0
        reason = self.miss_text.format(*[self.spell(detail) for detail in self.miss_details])
        kept.append((self.miss_score, self.rewriter.describe(self.facts.nodes[slot]), reason))
        kept.sort(key=itemgetter(0), reverse=True)
        del kept[MISSES_KEPT:]
        return 0

    cdef str spell(self, detail):
        if slot_of(self.facts, detail) >= 0:
            return str(self.rewriter.describe(detail))
        return str(detail) if isinstance(detail, str) else reprlib.repr(detail)
