"""Arithmetic, comparisons and logic on symbolic integers and booleans.

PyTorch computes each distinct operation once. Later calls get a new node around the remembered
expression, since tracers tell nodes apart by identity. The key holds the operands after the
ShapeEnv's replacements, so nothing that the ShapeEnv learns makes an entry wrong.
"""

import operator

import torch
from torch import SymBool, SymInt
from torch._logging import _internal as logging_state
from torch.fx.experimental import sym_node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from fastfx.errors import VerificationError

cimport cython

from fastfx.torch.dropin.symbolic.nodes cimport (
    current_term,
    is_stock_node,
    make_constant,
    make_node,
    plain_env,
    wrap,
)
from fastfx.torch.dropin.symbolic.terms cimport Term, term_of, term_of_constant
from fastfx.torch.dropin.symbolic.tracking cimport can_track, track, tracing_mode
from fastfx.torch.upstream.logs cimport is_debugging
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef str NODE = "torch.fx.experimental.sym_node:SymNode."
cdef str UNUSUAL = "floats, nested ints, logging or an unusual ShapeEnv"
cdef object LOG = sym_node.sym_node_log
cdef bint verifying = False


def configure(bint verify):
    global verifying
    verifying = verify


@cython.final
@cython.freelist(8)
cdef class Operand:
    """What an operation needs of a node, read once. A Python constant gets a node on demand."""

    cdef object node, hint, constant
    cdef Term term

    cdef object as_node(self, env):
        if self.node is None:
            self.node = make_constant(env, self.constant)
        return self.node

    cdef object as_value(self):
        return wrap(self.node) if self.constant is None else self.constant

    cdef bint is_sorted_sum(self) except -1:
        return self.constant is None and self.node._optimized_summation


cdef Operand read(node, env, pytype):
    """Return None unless this is a stock node of this ShapeEnv and type."""
    if not is_stock_node(node) or node.shape_env is not env or node.pytype is not pytype:
        return None
    cdef Operand operand = Operand.__new__(Operand)
    operand.node, operand.hint, operand.constant = node, node._hint, node.constant
    operand.term = current_term(node, env)
    is_plain = operand.term is not None and (operand.hint is None or type(operand.hint) is pytype)
    return operand if is_plain else None


cdef object silent_env(node):
    """The node's ShapeEnv, or None if it is unusual or if operations are being logged."""
    return None if logging_state.GET_DTRACE_STRUCTURED or is_debugging(LOG) else plain_env(node)


cdef Operand literal(value):
    cdef Operand operand = Operand.__new__(Operand)
    operand.hint = operand.constant = value
    operand.term = term_of_constant(value)
    return operand


@cython.final
cdef class Operation:
    """A binary method of SymNode.

    `special` is the name that SymInt or SymBool has for it, and `mirror` the name of the comparison
    that Python calls in its place when the left operand is a plain int.
    """

    cdef readonly str name
    cdef readonly str special
    cdef readonly object operand_type
    cdef object result_type
    cdef object function
    cdef str mirror
    cdef Py_ssize_t index
    cdef Original stock

    def __cinit__(self, name, special, function, operand_type=int, result_type=int, mirror=None):
        self.name, self.special, self.function = name, special, function
        self.operand_type, self.result_type, self.mirror = operand_type, result_type, mirror
        self.index = len(OPERATIONS)
        self.stock = original(NODE + name)
        OPERATIONS[name] = self

    cdef object apply(self, env, Operand left, Operand right):
        """Return the node of the result."""
        mode = tracing_mode()
        node = self.recall(env, left, right) if mode is None else self.trace(mode, env, left, right)
        if node is not None:
            return node
        if mode is not None:
            return self.hand_over("first use or sym_max under make_fx", env, left, right)
        node = self.hand_over("first use", env, left, right)
        self.learn(left, right, node)
        return node

    cdef object hand_over(self, str reason, env, Operand left, Operand right):
        return self.stock.because(reason)(left.as_node(env), right.as_node(env))

    cdef dict results_of(self, Term left):
        if not left.results:
            left.results = [{} for _ in range(len(OPERATIONS))]
        return <dict>left.results[self.index]

    cdef object key_for(self, Operand left, Operand right):
        """The key among the left operand's results, or None if the result may not be kept."""
        if self is not ADD or not (left.is_sorted_sum() or right.is_sorted_sum()):
            return right.term
        # A replacement can make it untrue that a node is a sorted sum of symbols.
        for node in (left.node, right.node):
            if node is not None and node.expr is not node._expr:
                return None
        return right.term, left.is_sorted_sum(), right.is_sorted_sum()

    cdef object recall(self, env, Operand left, Operand right):
        """A new node for the result, or None if PyTorch has not computed it yet."""
        found = self.results_of(left.term).get(self.key_for(left, right))
        if found is None:
            return None
        hint = None
        if left.hint is not None and right.hint is not None:
            hint = self.function(left.hint, right.hint)
        term, is_sorted_sum = <tuple>found
        node = make_node(<Term>term, env, self.result_type, hint, None, is_sorted_sum)
        if verifying:
            self.verify(left.as_node(env), right.as_node(env), node)
        return node

    cdef learn(self, Operand left, Operand right, node):
        # Where sympy does not know the signs, a remainder depends on the ShapeEnv's ranges.
        if self is MOD and not (left.term.expr.is_nonnegative and right.term.expr.is_nonnegative):
            return
        key, term = self.key_for(left, right), term_of(node._expr)
        if key is not None and term is not None and node.pytype is self.result_type:
            self.results_of(left.term)[key] = (term, node._optimized_summation)

    cdef verify(self, left, right, node):
        with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
            expected = self.stock.function(left, right)
        ours, theirs = [(n._expr, n.pytype, n._hint, n.constant) for n in (node, expected)]
        if ours != theirs:
            raise VerificationError(
                f"SymNode.{self.name}({left}, {right}): fastfx gave {ours}, PyTorch {theirs}"
            )

    cdef object trace(self, mode, env, Operand left, Operand right):
        """Recall the result and give it a proxy. Returns None, having done nothing, if it cannot.

        PyTorch unwraps constants here and applies the Python operator, which this follows.
        """
        if self is MAX or self is MIN or not can_track(mode):
            return None  # sym_max and sym_min call the torch function modes
        a, b = left.constant, right.constant
        if a is not None and b is not None:
            return make_constant(env, self.function(a, b))
        if self is MUL and (a == 1 or b == 1):
            return left.node if b == 1 else right.node
        if a is not None and self.mirror is not None:
            node = (<Operation>OPERATIONS[self.mirror]).recall(env, right, left)
        else:
            node = self.recall(env, left, right)
        if node is not None:
            track(mode.tracer, self.function, left.as_value(), right.as_value(), node)
        return node


cdef dict OPERATIONS = {}
cdef Operation ADD = Operation("add", "add", operator.add)
cdef Operation MUL = Operation("mul", "mul", operator.mul)
cdef Operation MOD = Operation("mod", "mod", operator.mod)
cdef Operation MAX = Operation("sym_max", "sym_max", torch.sym_max)
cdef Operation MIN = Operation("sym_min", "sym_min", torch.sym_min)
Operation("sub", "sub", operator.sub)
Operation("int_floordiv", "int_floordiv", operator.floordiv)
Operation("eq", "eq", operator.eq, int, bool, "eq")
Operation("ne", "ne", operator.ne, int, bool, "ne")
Operation("lt", "lt", operator.lt, int, bool, "gt")
Operation("le", "le", operator.le, int, bool, "ge")
Operation("gt", "gt", operator.gt, int, bool, "lt")
Operation("ge", "ge", operator.ge, int, bool, "le")
Operation("and_", "and", operator.and_, bool, bool)
Operation("or_", "or", operator.or_, bool, bool)

cdef Guard METHODS = Guard(*[NODE + name for name in OPERATIONS])


def operations():
    return list(OPERATIONS.values())


def node_method(Operation operation not None):
    """Make the operation's method for SymNode."""

    def method(self, other):
        cdef Operand left, right
        env = silent_env(self)
        if env is not None:
            left = read(self, env, operation.operand_type)
            right = None if left is None else read(other, env, operation.operand_type)
            if right is not None:
                return operation.apply(env, left, right)
        return operation.stock.because(UNUSUAL)(self, other)

    return method


def special_method(Operation operation not None, Original stock not None, bint reflected):
    """Make the operation's method for SymInt or SymBool, such as `__add__` or `__radd__`."""
    pytype = operation.operand_type
    symbolic = SymInt if pytype is int else SymBool

    def method(self, other):
        cdef Operand left, right
        node = self.node if type(self) is symbolic else None
        env = silent_env(node)
        is_constant = type(other) is pytype
        if env is not None and (is_constant or type(other) is symbolic):
            left = read(node, env, pytype)
            right = literal(other) if is_constant else read(other.node, env, pytype)
            if left is not None and right is not None and METHODS.holds_for_class_of(node):
                if reflected:
                    left, right = right, left
                return wrap(operation.apply(env, left, right))
        return stock.because(UNUSUAL)(self, other)

    return method
