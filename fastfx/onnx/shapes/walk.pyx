"""The order of inference: each node once, after those that it needs."""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.onnx.model.operators import Operator
from fastfx.onnx.shapes.facts import Facts


cdef class Walk:
    """Keeps the `Facts` of nodes, and finds those that it lacks. `Inference` says how.

    A call whose operator has met the same facts before takes that result without more ado.
    """

    cdef readonly dict _facts  # by node
    cdef readonly dict _calls  # the CallInference of each operator

    def __cinit__(self):
        self._facts, self._calls = {None: None}, {}

    def __getitem__(self, node):
        if node not in self._facts:
            self.walk(node)
        return self._facts[node] or Facts(cause=node)

    cdef int walk(self, node) except -1:
        # Stacks of suspended nodes, since a graph may be far deeper than Python's recursion.
        cdef list nodes = [node], needs = [self.needs(node)]
        while nodes:
            for needed in needs[-1]:
                if needed not in self._facts:
                    nodes.append(needed)
                    needs.append(self.needs(needed))
                    break
            else:
                PyErr_CheckSignals()
                node = nodes.pop()
                self._facts[node] = self.infer(node)
                needs.pop()
        return 0

    cdef object needs(self, node):
        is_plain = type(node.target) is Operator and not node.kwargs
        return iter(node.args) if is_plain else self._needs(node)

    cdef object infer(self, node):
        call = self._calls.get(node.target)
        if call is not None:
            facts = call.known.get(tuple([self._facts[each] for each in node.args]))
            if facts is not None and not self.stays(node):
                return facts
        return self._infer(node)
