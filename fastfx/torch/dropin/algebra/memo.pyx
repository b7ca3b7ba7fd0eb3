"""Remember what sympy's pure functions give for expressions of sizes and indices.

Each layer of a model repeats the same few hundred. Only expressions that are built from integers,
symbols, sums, products and PyTorch's own functions are remembered, so a user's own use of sympy,
with its subclasses, floats and matrices, runs as before.
"""

import sympy
from sympy.core.parameters import global_parameters

cimport cython

from fastfx.torch.upstream.originals cimport Original

cdef enum:
    CAPACITY = 4096
    DEPTH = 8  # expressions share subtrees, so that a full walk could take exponential time

cdef object Basic = sympy.Basic
cdef object Integer = sympy.Integer
cdef object PARAMETERS = global_parameters
cdef tuple CLASS_HOMES = ("sympy.core.", "sympy.functions.", "torch.utils._sympy.")
cdef tuple OPERATORS = (sympy.Add, sympy.Mul, sympy.Pow)


cpdef bint has_default_parameters() except -1:
    return PARAMETERS.evaluate and PARAMETERS.distribute


cdef bint is_size_expression(expr, int depth) except -1:
    cls = type(expr)
    if cls is sympy.Symbol:
        return expr.is_integer is True
    if cls not in OPERATORS and cls.__module__ != "torch.utils._sympy.functions":
        return isinstance(expr, Integer)
    for operand in expr.args:
        if depth == 0 or not is_size_expression(operand, depth - 1):
            return False
    return True


cdef inline bint is_literal(value) noexcept:
    cls = type(value)
    return cls is int or cls is bool or value is None or isinstance(value, type)


cdef bint may_remember(value) except -1:
    if isinstance(value, type):  # the class to construct; a user's subclass may edit the result
        return value.__module__.startswith(CLASS_HOMES)
    return is_literal(value) or is_size_expression(value, DEPTH)


@cython.final
cdef class Memo:
    """Stands in for one of sympy's functions, and calls it once for each distinct question."""

    cdef Original stock
    cdef dict results

    def __cinit__(self, Original stock not None):
        self.stock, self.results = stock, {}

    def __call__(self, /, *args, **kwargs):
        cdef tuple values = args + tuple(kwargs.values()) if kwargs else args
        cdef list parts = list(kwargs)
        for value in values:
            if not (isinstance(value, Basic) or is_literal(value)):
                return self.stock.because("not a size")(*args, **kwargs)
            parts.append(type(value))  # since True == 1 == Integer(1)
            parts.append(value)
        if not has_default_parameters():
            return self.stock.because("global parameters")(*args, **kwargs)
        key = tuple(parts)
        try:
            result = self.results.get(key)
        except TypeError:
            return self.stock.because("unhashable")(*args, **kwargs)
        if result is None:
            result = self.stock.because("first use")(*args, **kwargs)
            if all([may_remember(value) for value in values]):
                if len(self.results) >= CAPACITY:
                    self.results.clear()
                self.results[key] = result
        return result
