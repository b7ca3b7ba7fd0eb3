"""One record for each distinct sympy expression, which holds what has been computed from it.

A trace makes hundreds of thousands of SymNodes from a few hundred expressions. sympy hashes and
compares in Python, and walks the tree for `is_number`, so a record is found by the expression's
address. It holds only facts that are true in every ShapeEnv.
"""

import sympy
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

cimport cython

cdef enum:
    CAPACITY = 20000

cdef object TRUE = sympy.true
cdef object FALSE = sympy.false
cdef dict BY_ADDRESS = {}  # holds the expression too, so that its address is not reused
cdef dict BY_VALUE = {}
cdef dict INTEGERS = {}


@cython.final
cdef class Term:
    def __cinit__(self, expr):
        self.expr = expr
        self.is_constant = expr.is_number or expr is TRUE or expr is FALSE
        self.as_int = int(expr) if isinstance(expr, sympy.Integer) else None
        self.is_symbol = isinstance(expr, sympy.Symbol)
        self.results = []

    cdef bint has_unbacked_symbols(self) except -1:
        if self.unbacked is None:
            self.unbacked = bool(free_unbacked_symbols(self.expr))
        return self.unbacked


cdef Term term_of(expr):
    """The record of an expression, or None if it is not sympy's."""
    address = <size_t><void*>expr
    found = BY_ADDRESS.get(address)
    if found is not None:
        return <Term>(<tuple>found)[0]
    if not isinstance(expr, sympy.Basic):
        return None
    if len(BY_ADDRESS) >= CAPACITY:
        forget()
    found = BY_VALUE.get(expr)
    if found is None:
        found = BY_VALUE.setdefault(expr, Term(expr))
    BY_ADDRESS[address] = (found, expr)
    return <Term>found


cdef Term term_of_constant(value):
    """The record of a Python int or bool."""
    if value is True or value is False:
        return term_of(TRUE if value is True else FALSE)
    found = INTEGERS.get(value)
    if found is None:
        found = INTEGERS[value] = term_of(sympy.Integer(value))
    return <Term>found


def forget():
    """Drop every record."""
    BY_ADDRESS.clear()
    BY_VALUE.clear()
    INTEGERS.clear()
