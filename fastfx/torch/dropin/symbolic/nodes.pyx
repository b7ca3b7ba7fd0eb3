"""Making SymNodes, reading their expressions, and asking the ShapeEnv about them.

Every question still reaches `ShapeEnv.evaluate_sym_node`, in PyTorch's order, because its caches
decide which guards are recorded.
"""

import sympy
from torch import SymBool, SymInt
from torch.fx.experimental import _config as config
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fastfx.torch.dropin.symbolic.terms cimport Term, term_of, term_of_constant
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef str PREFIX = "torch.fx.experimental.sym_node:SymNode."
cdef Original EXPR = original(PREFIX + "expr")
cdef Original MAYBE_AS_INT = original(PREFIX + "maybe_as_int")
cdef Original WRAP_INT = original(PREFIX + "wrap_int")
cdef Original WRAP_BOOL = original(PREFIX + "wrap_bool")
cdef Original GUARD_BOOL = original(PREFIX + "guard_bool")
cdef Original EXPECT_TRUE = original(PREFIX + "expect_true")
cdef Original GUARD_OR_FALSE = original(PREFIX + "guard_or_false")
cdef Original GUARD_OR_TRUE = original(PREFIX + "guard_or_true")
cdef Guard INLINED = Guard(
    *[PREFIX + name for name in ("__init__", "expr", "hint", "evaluate", "guard_bool", "wrap_int")]
)

cdef object Node = SymNode
cdef object Environment = ShapeEnv
cdef object Int = SymInt
cdef object Bool = SymBool
cdef object TRUE = sympy.true
cdef object FALSE = sympy.false
cdef str UNUSUAL = "unusual ShapeEnv"
cdef bint RANGES_ARE_VERSIONED = hasattr(SymNode(1, None, int, 1), "_expr_range_ver")
cdef object allocate = object.__new__


cdef bint is_stock_node(node) noexcept:
    return type(node) is Node and INLINED.holds_for_class_of(node)


cdef object plain_env(node):
    """The ShapeEnv of a stock SymNode, if it neither validates nor records; otherwise None."""
    if not is_stock_node(node):
        return None
    env = node.shape_env
    if type(env) is not Environment or env._translation_validation_enabled is not False:
        return None
    return env if env.should_record_events is False else None


cdef Term current_term(node, env):
    """A node's expression after the ShapeEnv's replacements, or None if it is not sympy's."""
    cdef Term term = term_of(node._expr)
    if term is None or term.is_constant or not env._replacements_version_counter:
        return term
    return term_of(replaced(node, env))


cdef object replaced(node, env):
    """Apply the replacements, through the node's own cache of the result."""
    version = env._replacements_version_counter
    cached = node._expr_cache
    if RANGES_ARE_VERSIONED:
        ranges = env._var_to_range_version_counter
        if cached is not None and node._expr_ver == version and node._expr_range_ver == ranges:
            return cached
    elif cached is not None and node._expr_ver == version:
        return cached
    node._expr_cache = cached = env.replace(node._expr)
    node._expr_ver = version
    if RANGES_ARE_VERSIONED:
        node._expr_range_ver = ranges
    return cached


cdef object make_node(Term term, env, pytype, hint, constant, summation):
    node = allocate(Node)
    node._expr = term.expr
    node.shape_env = env
    node.pytype = pytype
    node._optimized_summation = summation
    node._expr_ver = -1
    if RANGES_ARE_VERSIONED:
        node._expr_range_ver = -1
    node._expr_cache = None
    node._hint = hint
    node.constant = constant
    node.fx_node = False
    return node


cdef object make_constant(env, value):
    """A node for a Python int or bool."""
    return make_node(term_of_constant(value), env, type(value), value, value, False)


cdef object wrap(node):
    """What Python code sees of an integer or boolean node: its constant, a SymInt or a SymBool."""
    constant = node.constant
    if constant is not None:
        return constant
    value = allocate(Int if node.pytype is int else Bool)
    value.node = node
    return value


def expr(self):
    plain = self._expr
    cdef Term term = term_of(plain)
    if term is not None and term.is_constant:
        return plain
    env = self.shape_env
    if term is None or env is None:
        return EXPR.because("no expression or no ShapeEnv").fget(self)
    return replaced(self, env) if env._replacements_version_counter else plain


def maybe_as_int(self):
    env = self.shape_env
    cdef Term term = None if env is None else current_term(self, env)
    if term is None or term.is_constant and term.as_int is None:
        return MAYBE_AS_INT.because("not an integer")(self)
    return term.as_int


def wrap_int(self, num):
    if type(num) is int and (env := plain_env(self)) is not None:
        return make_constant(env, num)
    return WRAP_INT.because(UNUSUAL)(self, num)


def wrap_bool(self, num):
    if type(num) is bool and (env := plain_env(self)) is not None:
        return make_constant(env, num)
    return WRAP_BOOL.because(UNUSUAL)(self, num)


cdef bint truth(answer) except -1:
    return answer is TRUE or answer is not FALSE and bool(answer)


def guard_bool(self, file, line):
    if (env := plain_env(self)) is not None:
        return truth(env.evaluate_sym_node(self))
    return GUARD_BOOL.because(UNUSUAL)(self, file, line)


def expect_true(self, file, line):
    cdef Term term
    env = plain_env(self)
    if env is not None and not env.prefer_deferred_runtime_asserts_over_guards:
        term = None if self._hint is None else current_term(self, env)
        if term is not None and not term.has_unbacked_symbols():
            return truth(env.evaluate_sym_node(self))
    return EXPECT_TRUE.because("runtime assertion")(self, file, line)


cdef object guard_or(Original stock, node, file, line, fallback):
    env = plain_env(node)
    if env is None or node.pytype is not bool or config.backed_size_oblivious:
        return stock.because(UNUSUAL)(node, file, line)
    return truth(env.evaluate_sym_node(node, fallback_value=fallback))


def guard_or_false(self, file, line):
    return guard_or(GUARD_OR_FALSE, self, file, line, False)


def guard_or_true(self, file, line):
    return guard_or(GUARD_OR_TRUE, self, file, line, True)
