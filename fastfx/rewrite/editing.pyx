"""One rewrite as a transaction: add the replacement's nodes, and then put them to use or undo."""

cimport cython

from fastfx.ir.arguments cimport check_depth, is_scalar
from fastfx.rewrite.facts cimport IS_CONSTANT, IS_ERASED, Facts, slot_of

from fastfx.rewrite.language import RuleError
from fastfx.rewrite.values import MatchOperators, Value


@cython.final
cdef class Editor:
    """Edits the graph of `facts`, and keeps them true."""

    def __cinit__(self, Facts facts not None, bint exact):
        self.facts, self.anchor, self.results, self.added = facts, -1, [], []
        self.op = MatchOperators(self, facts.language, exact)

    def root(self):
        """Return the Value of the match's first result."""
        return self.wrap(self.facts.nodes[self.results[0]])

    def emit(self, name, args, kwargs):
        """Add a call for a replacement, and return its Value."""
        if self.anchor < 0:
            raise RuleError("only a replacement can call an operator, and only while it runs")
        root = self.facts.nodes[self.anchor]
        node = self.facts.language.emit(name, self.unwrap(args), self.unwrap(kwargs), root)
        self.take_in()
        return self.wrap(node)

    cpdef wrap(self, argument, int depth=0):
        """Return an argument with a Value for each node."""
        cdef Py_ssize_t slot = slot_of(self.facts, argument)
        if slot >= 0:
            return Value(self.op, argument, self.facts.marks.at[slot] & IS_CONSTANT != 0)
        check_depth(depth)
        if isinstance(argument, list):
            return [self.wrap(item, depth + 1) for item in argument]
        if type(argument) is tuple:
            return tuple([self.wrap(item, depth + 1) for item in argument])
        if isinstance(argument, dict):
            return {key: self.wrap(item, depth + 1) for key, item in argument.items()}
        return argument

    cdef object unwrap(self, argument, int depth=0):
        if is_scalar(argument):
            return argument
        check_depth(depth)
        if type(argument) is list:
            return [self.unwrap(item, depth + 1) for item in <list>argument]
        if type(argument) is tuple:
            return tuple([self.unwrap(item, depth + 1) for item in <tuple>argument])
        if type(argument) is dict:
            return {key: self.unwrap(item, depth + 1) for key, item in (<dict>argument).items()}
        node = argument.node if type(argument) is Value else argument
        cdef Py_ssize_t slot = slot_of(self.facts, node)
        if node is argument and type(node) is not type(self.facts.nodes[self.anchor]):
            return argument
        if slot < 0 or self.facts.marks.at[slot] & IS_ERASED:
            raise RuleError(f"the replacement uses {node}, which belongs to another match")
        if slot in self.results or not self.facts.precedes(slot, self.anchor):
            raise RuleError(f"the replacement uses {node}, which it replaces or comes before")
        return node

    cdef int begin(self, Py_ssize_t anchor) except -1:
        node = self.facts.nodes[anchor]
        self.insertion = self.facts.graph.inserting_before(node)
        self.insertion.__enter__()
        self.anchor, self.newest, self.added = anchor, node.prev, []
        return 0

    cdef int take_in(self) except -1:
        """Learn of the nodes that the language has added."""
        anchor = self.facts.nodes[self.anchor]
        while (node := self.newest.next) is not anchor:
            self.newest = node
            self.added.append(self.facts.add(node, self.anchor))
        return 0

    cdef list adapt(self, returned):
        """Return the slot of the node that stands for each result."""
        cdef Py_ssize_t count = len(self.results)
        if count == 1:
            is_wrapped = type(returned) is tuple and len(returned) == 1
            returned = returned if is_wrapped else (returned,)
        elif not isinstance(returned, (tuple, list)) or len(returned) != count:
            raise RuleError(f"the replacement must return {count} values, as the pattern does")
        nodes = [
            self.facts.language.adapt(self.facts.nodes[slot], self.unwrap(value))
            for slot, value in zip(self.results, returned)
        ]
        self.take_in()
        cdef list slots = [slot_of(self.facts, node) for node in nodes]
        if -1 in slots:
            raise RuleError("the replacement returned something that is not in the graph")
        return slots

    cdef int commit(self, set calls, list replacements) except -1:
        cdef Facts facts = self.facts
        for result, replacement in zip(self.results, replacements):
            facts.language.replace(facts.nodes[result], facts.nodes[replacement])
            facts.unite(result, replacement)
        self.take_in()
        self.end()
        for slot in self.added:
            for source in facts.aliased(slot):
                facts.unite(source, slot)
        return facts.erase_unused([*self.added, *self.results], calls.union(self.added))

    cdef int undo(self) except -1:
        if self.anchor >= 0:
            self.take_in()
            self.end()
            for slot in reversed(self.added):
                self.facts.erase(slot)
        return 0

    cdef int end(self) except -1:
        self.anchor = -1
        self.insertion.__exit__(None, None, None)
        return 0
