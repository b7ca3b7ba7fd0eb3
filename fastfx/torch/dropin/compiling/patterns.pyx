"""Rule out an Inductor pattern by its operators alone, before PyTorch tries to match it.

Nearly all attempts fail within a few nodes, after PyTorch has built a context, a match and an
error for each level.
"""

from torch._inductor.pattern_matcher import CallFunction, FailedMatch, MultiOutputPattern
from torch.fx import Node

from fastfx.errors import VerificationError

cimport cython

from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef str MODULE = "torch._inductor.pattern_matcher:"
cdef Original MATCH = original(MODULE + "PatternExpr.match")
cdef Original MATCH_OUTPUTS = original(MODULE + "MultiOutputPattern.match")
cdef Guard CALL = Guard(MODULE + "_TargetArgsExpr._match", MODULE + "_TargetExpr._match_fns")
cdef Guard OUTPUTS = Guard(MODULE + "MultiOutputPattern._match")
cdef bint verifying = False

cdef enum:
    DEPTH = 6  # patterns share subpatterns, so that a full walk could take exponential time


def configure(bint verify):
    global verifying
    verifying = verify


cdef bint may_match(pattern, node, int depth) except -1:
    """False if a call in the pattern, reached through positional arguments, is not the node's."""
    if type(pattern) is not CallFunction or not CALL.holds(pattern):
        return True
    if not isinstance(node, Node) or node.op != "call_function":
        return False
    if node.target not in pattern.fns_set._dict:
        return False
    cdef tuple expected = pattern.args
    actual = node.args
    if len(expected) != len(actual):
        return False
    # Where the node lacks keywords, PyTorch rearranges its arguments by the operator's schema.
    if depth == 0 or len(node.kwargs) < len(pattern.kwargs):
        return True
    for index in range(len(expected)):
        if not may_match(expected[index], actual[index], depth - 1):
            return False
    return True


@cython.final
cdef class Explanation:
    """Why a match fails, in PyTorch's words, worked out when somebody prints it."""

    cdef object match, pattern, node

    def __format__(self, spec):
        return str(self.match(self.pattern, self.node))


cdef object attempt(Original stock, pattern, root, node):
    if not isinstance(node, Node) or may_match(root, node, DEPTH):
        return stock.because("the operators fit")(pattern, node)
    if verifying and stock.function(pattern, node):
        raise VerificationError(f"{pattern} matches {node.format_node()}, which fastfx ruled out")
    cdef Explanation why = Explanation.__new__(Explanation)
    why.match, why.pattern, why.node = stock.function, pattern, node
    return FailedMatch("{}", why)


def match(self, node):
    return attempt(MATCH, self, self, node)


def match_outputs(self, node):
    is_stock = type(self) is MultiOutputPattern and OUTPUTS.holds(self)
    return attempt(MATCH_OUTPUTS, self, self.outputs[0] if is_stock else None, node)
