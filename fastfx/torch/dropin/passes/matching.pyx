"""Find the places where a graph computes what a pattern graph does."""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.flow cimport position
from fastfx.analysis.users cimport Users


cdef class Matcher:
    """Binds the nodes of a pattern to those of a graph, working back from the pattern's anchors.

    A match is a dict from pattern nodes to what they stand for, in the order of binding. A
    placeholder may stand for a literal, and no node is bound twice. A host subclasses this to
    say when attributes are alike, and when calls that are spelled differently are the same.
    """

    cdef object node_type
    cdef bint any_input
    cdef bint any_literal
    cdef str name_part

    # The match so far, and its values: the nodes as a set and the rest as a list.
    cdef dict bound
    cdef set taken
    cdef list literals

    def __cinit__(self):
        self.bound, self.taken, self.literals = {}, set(), []

    def __init__(self, type node_type, bint any_input, bint any_literal, str name_part):
        """With `any_input` a placeholder matches any node, and with `any_literal` literals need
        not agree. An anchor also matches every node whose name contains `name_part`.
        """
        self.node_type = node_type
        self.any_input, self.any_literal, self.name_part = any_input, any_literal, name_part

    def attributes_match(self, wanted, node):
        """Whether two get_attr nodes read the same kind of thing."""
        return wanted.target == node.target

    def align(self, wanted, node):
        """Return comparable argument lists for calls with unlike counts or keywords, or None."""
        return None

    def matches(self, list anchors not None, list nodes not None):
        """Yield each match, ordered by the nodes that the anchors stand for.

        An anchor that resembles no node at all is left unbound.
        """
        cdef list searches = [(anchor, self._candidates(anchor, nodes)) for anchor in anchors]
        searches = [search for search in searches if search[1]]
        if not searches:
            return
        # Reading an attribute can fail, and a candidate that is ruled out early would hide it.
        narrow = not self.any_literal and all(
            [node.op != "get_attr" for node in anchors[0].graph.nodes]
        )
        # For each anchor under way: its untried candidates, and the size of the match without it.
        cdef list trials = [(iter(searches[0][1]), 0)]
        while trials:
            PyErr_CheckSignals()
            untried, size = trials[-1]
            self._unbind_beyond(size)
            node = next(untried, None)
            if node is None:
                trials.pop()
            elif not self._bind(searches[len(trials) - 1][0], node):
                continue
            elif len(trials) == len(searches):
                yield self.bound.copy()
            else:
                anchor, candidates = searches[len(trials)]
                nearby = self._nearby(anchor, candidates) if narrow else candidates
                trials.append((iter(nearby), len(self.bound)))

    cdef dict _candidates(self, anchor, list nodes):
        """The nodes that resemble `anchor`, each with its place among them."""
        cdef dict found = {}
        op, target = anchor.op, anchor.target
        for node in nodes:
            if (self.name_part and self.name_part in node.name) or self._resembles(
                anchor, op, target, node
            ):
                found[node] = len(found)
        return found

    cdef bint _resembles(self, wanted, op, target, node) except -1:
        if self.any_input and op == "placeholder":
            return True
        if node.op != op:
            return False
        if op == "get_attr":
            return self.attributes_match(wanted, node)
        return op == "placeholder" or op == "output" or target == node.target

    cdef object _nearby(self, anchor, dict candidates):
        """The candidates that are as far below some bound node as `anchor` is in the pattern."""
        cdef Py_ssize_t distance = 0
        cdef set seen = {anchor}
        cdef list frontier = [anchor]
        while frontier:
            for wanted in frontier:
                if isinstance(self.bound.get(wanted), self.node_type):
                    return _candidates_below(self.bound[wanted], distance, candidates)
            inputs = {source: None for wanted in frontier for source in wanted.all_input_nodes}
            frontier = [source for source in inputs if source not in seen]
            seen.update(frontier)
            distance += 1
        return candidates

    cdef bint _bind(self, anchor, candidate) except -1:
        """Bind an anchor and all that it depends on. On failure, some may be left bound."""
        cdef list pending = []
        if not self._bind_node(anchor, candidate, True, pending):
            return False
        while pending:
            wanted, value = pending.pop()
            if isinstance(wanted, self.node_type) and isinstance(value, self.node_type):
                if not self._bind_node(wanted, value, False, pending):
                    return False
            elif isinstance(wanted, (list, tuple)) and isinstance(value, (list, tuple)):
                if not _push_pairs(pending, wanted, value):
                    return False
            elif not self._bind_literal(wanted, value) and not self.any_literal:
                return False
        return True

    cdef bint _bind_node(self, wanted, node, bint is_candidate, list pending) except -1:
        if wanted in self.bound:
            return self.bound[wanted] == node
        if node in self.taken or node in self.literals:
            return False
        op = wanted.op
        if not (is_candidate or self._resembles(wanted, op, wanted.target, node)):
            return False
        self.bound[wanted] = node
        self.taken.add(node)
        if op == "placeholder":
            return True
        wanted_args, wanted_kwargs = wanted.args, wanted.kwargs
        args, kwargs = node.args, node.kwargs
        if len(wanted_args) != len(args) or (
            (wanted_kwargs or kwargs) and list(wanted_kwargs) != list(kwargs)
        ):
            aligned = self.align(wanted, node)
            return aligned is not None and _push_pairs(pending, aligned[0], aligned[1])
        if kwargs:
            _push_pairs(pending, list(wanted_kwargs.values()), list(kwargs.values()))
        return _push_pairs(pending, wanted_args, args)

    cdef bint _bind_literal(self, wanted, value) except -1:
        if not isinstance(wanted, self.node_type):
            return type(value) is type(wanted) and value == wanted
        if wanted.op != "placeholder":
            return False
        if wanted in self.bound:
            return self.bound[wanted] == value
        self.bound[wanted] = value
        self.literals.append(value)
        return True

    cdef _unbind_beyond(self, Py_ssize_t size):
        while len(self.bound) > size:
            value = self.bound.popitem()[1]
            if isinstance(value, self.node_type):
                self.taken.remove(value)
            else:
                self.literals.pop()


cdef bint _push_pairs(list pending, wanted, values) except -1:
    """Stack up two sequences so that they come off in pairs, in order, if they are as long."""
    cdef Py_ssize_t index
    if len(wanted) != len(values):
        return False
    for index in reversed(range(len(wanted))):
        pending.append((wanted[index], values[index]))
    return True


cdef object _candidates_below(node, Py_ssize_t distance, dict candidates):
    """The candidates at the end of a path of `distance` steps, or all, if that is less work."""
    cdef set reached = {node}
    for _ in range(distance):
        if sum([len(source.users) for source in reached]) > len(candidates):
            return candidates
        reached = {user for source in reached for user in source.users}
    return sorted([found for found in reached if found in candidates], key=candidates.get)


def body_of(dict match not None):
    """The nodes that a match would replace."""
    return [node for wanted, node in match.items() if wanted.op not in ("placeholder", "output")]


def is_contained(dict match not None, results):
    """Whether nothing outside a match uses it, except through the pattern's `results`."""
    inside = {node: wanted for wanted, node in match.items() if wanted.op != "placeholder"}
    for node, wanted in inside.items():
        if wanted not in results:
            for user in node.users:
                if user not in inside:
                    return False
    return True


def is_convex(Users users not None, nodes):
    """Whether no path leaves `nodes` and comes back. In an ordered graph, it looks between them."""
    cdef set inside = {position(users.flow, node) for node in nodes}, outside = set()
    if -1 in inside:
        raise ValueError("the nodes must be in the graph")
    cdef int end = max(inside, default=0) if users.ordered else users.count
    cdef list pending = list(inside)
    cdef int node_at, edge, user
    cdef bint has_left
    while pending:
        node_at = pending.pop()
        has_left = node_at in outside
        for edge in range(users.first[node_at], users.first[node_at + 1]):
            user = users.user[edge]
            if user > end or user in outside:
                continue
            if user not in inside:
                outside.add(user)
                pending.append(user)
            elif has_left:
                return False
    return True
