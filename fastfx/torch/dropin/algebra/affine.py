"""`sympy.simplify` for the indices of loops, nearly all of which are as simple as they can be.

Inductor calls it to find strides. It tries a dozen rewrites, for several milliseconds, and ends
with the sum that it was given.
"""

from typing import Any

import sympy

from fastfx.torch.dropin.algebra.memo import has_default_parameters
from fastfx.torch.upstream.originals import original

_SIMPLIFY = original("sympy.simplify.simplify:simplify")
_DEFAULTS = (1.7, sympy.count_ops, False, False, True)
_DIVISIONS = ("FloorDiv", "ModularIndexing")


def _is_variable(expr: Any) -> bool:
    return type(expr) is sympy.Symbol and expr.is_integer is True and not expr.is_zero


def _is_division(expr: Any) -> bool:
    """Whether this is a quotient or remainder of a variable, or of its successor, by constants."""
    cls = type(expr)
    if cls.__module__ != "torch.utils._sympy.functions" or cls.__name__ not in _DIVISIONS:
        return False
    dividend, *constants = expr.args
    if type(dividend) is sympy.Add and len(dividend.args) == 2 and dividend.args[0] == 1:
        dividend = dividend.args[1]
    return _is_variable(dividend) and all(constant.is_Integer for constant in constants)


def _is_term(expr: Any) -> bool:
    if type(expr) is sympy.Mul and len(expr.args) == 2 and expr.args[0].is_Integer:
        expr = expr.args[1]
    return _is_variable(expr) or _is_division(expr)


def is_affine(expr: Any) -> bool:
    """Whether this is an evaluated sum of a constant and multiples of variables or divisions."""
    if not isinstance(expr, sympy.Expr):
        return False
    terms = expr.args if type(expr) is sympy.Add else (expr,)
    return all(term.is_Integer or _is_term(term) for term in terms) and _rebuilt(expr) == expr


def _rebuilt(expr: Any) -> Any:
    return expr.func(*map(_rebuilt, expr.args)) if expr.args else expr


def simplify(expr: Any, *options: Any, **kwargs: Any) -> Any:
    if not kwargs and options == _DEFAULTS and has_default_parameters() and is_affine(expr):
        return expr
    return _SIMPLIFY.because("not affine")(expr, *options, **kwargs)
