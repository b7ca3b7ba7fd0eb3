"""Symbolic sizes: polynomials in the dimensions that are not known until the model runs.

A size is an `int` or a `Symbolic`. Polynomials have one canonical form, so `a == b` means that the
two are equal for every input, and `a != b` only that this is not proved. What no polynomial can
express, such as a minimum or a quotient, is a new symbol, and equal operands give the same one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from itertools import count
from typing import TypeAlias
from weakref import WeakValueDictionary

from fastfx.ir.node import Node

# A larger polynomial is replaced by a symbol, so that each operation takes bounded time.
_MAX_TERMS, _MAX_DEGREE = 16, 8
_serials = count()


class Symbol:
    """An integer that is fixed for one run of the node that it comes from.

    Attributes:
        low, high: Its bounds, which may be infinite.
        origin: The input that has it, or the node whose result could not be inferred.
        name: The named dimension that it is or follows from, if any.
        function, operands: How it follows from other sizes, if it does.
    """

    __slots__ = ("__weakref__", "function", "high", "low", "name", "operands", "origin", "serial")

    def __init__(
        self, low: float, high: float, origin: Node | None = None, name: str | None = None
    ) -> None:
        self.low, self.high, self.origin, self.name = low, high, origin, name
        self.function: Callable[..., int] | None = None
        self.operands: tuple[Size, ...] = ()
        self.serial = next(_serials)


Monomial: TypeAlias = tuple[Symbol, ...]  # in the order of their serials
_BY_SERIAL = operator.attrgetter("serial")


class Symbolic:
    """A polynomial with at least one symbol: a coefficient for each product of symbols."""

    __slots__ = ("_hash", "_products", "high", "low", "quotients", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))
        # Each layer of a model repeats the same arithmetic, so results are kept, by operand.
        self._products: dict[Size, Size] = {}
        self.quotients: dict[Size, Size | None] = {}
        bounds = [_term_bounds(*term) for term in terms.items()]
        self.low: float = sum(low for low, _ in bounds)
        self.high: float = sum(high for _, high in bounds)

    def __eq__(self, other: object) -> bool:
        return type(other) is Symbolic and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _polynomial(terms)

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        if other in self._products:
            return self._products[other]
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right, key=_BY_SERIAL))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return self._products.setdefault(other, _polynomial(terms))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(
                [str(factor)] * (factor != 1 or not monomial)
                + [symbol.name or f"?{symbol.serial}" for symbol in monomial]
            )
            for monomial, factor in self.terms.items()
        )


Size: TypeAlias = int | Symbolic

_derived_symbols: WeakValueDictionary[object, Symbol] = WeakValueDictionary()


def _terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Symbolic) else {(): size}


def _polynomial(terms: dict[Monomial, int]) -> Size:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    too_large = len(terms) > _MAX_TERMS or max(map(len, terms)) > _MAX_DEGREE
    if too_large or max(map(abs, terms.values())) >= 2**63:
        return unknown(low=-math.inf)
    return Symbolic(terms)


def _term_bounds(monomial: Monomial, factor: int) -> tuple[float, float]:
    least: float = factor
    most: float = factor
    for symbol in monomial:
        ends = [a and b and a * b for a in (least, most) for b in (symbol.low, symbol.high)]
        least, most = min(ends), max(ends)
    # Bounds are loosened before they can outgrow a float, with which infinite ones combine.
    return (
        -math.inf if least < -(2**64) else min(least, 2**64),
        math.inf if most > 2**64 else max(most, -(2**64)),
    )


def _symbol(size: Size) -> Symbol | None:
    """Return the symbol that a size consists of, if it is just one."""
    if isinstance(size, Symbolic) and len(size.terms) == 1:
        ((monomial, factor),) = size.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _operands(function: Callable[..., int], size: Size) -> tuple[Size, ...]:
    """Return the operands of a size that is a call of `function`, or else the size itself."""
    symbol = _symbol(size)
    if symbol is not None and symbol.function is function and len(symbol.operands) < _MAX_TERMS:
        return symbol.operands
    return (size,)


def _derived(
    function: Callable[..., int], operands: Iterable[Size], least: float, most: float
) -> Size:
    """Return the one symbol for a function of some sizes. A frozenset's order does not count."""
    symbol = _derived_symbols.get(key := (function, operands))
    if symbol is None:
        symbol = _derived_symbols[key] = Symbol(least, most)
        symbol.function, symbol.operands = function, tuple(operands)
        if source := blame(operands):
            symbol.origin, symbol.name = source.origin, source.name
    return Symbolic({(symbol,): 1})


def unknown(
    origin: Node | None = None, name: str | None = None, low: float = 0, high: float = math.inf
) -> Symbolic:
    """Return a new symbol, which equals only itself."""
    return Symbolic({(Symbol(low, high, origin, name),): 1})


def low(size: Size) -> float:
    """Return a proved lower bound."""
    return size.low if isinstance(size, Symbolic) else size


def high(size: Size) -> float:
    """Return a proved upper bound."""
    return size.high if isinstance(size, Symbolic) else size


def name_of(size: Size) -> str | None:
    """Return the name of a size that is just one of the model's named dimensions."""
    symbol = _symbol(size)
    return symbol.name if symbol is not None and symbol.function is None else None


def blame(sizes: Iterable[Size]) -> Symbol | None:
    """Return a symbol that keeps some sizes from being static. One with no name comes first."""
    symbols = (s for size in sizes for monomial in _terms(size) for s in monomial if s.origin)
    return min(symbols, key=lambda symbol: (symbol.name is not None, symbol.serial), default=None)


def product(sizes: Iterable[Size]) -> Size:
    """Return the product of some sizes, such as the number of elements for a shape."""
    number: int = 1
    result: Size = 1
    for size in sizes:
        if isinstance(size, int):
            number *= size
        else:
            result = size * result
    return result * number


def at_least(a: Size, b: Size) -> bool:
    """Tell whether `a >= b` is proved."""
    return any(low(x - y) >= 0 for x in {a, *_operands(max, a)} for y in {b, *_operands(min, b)})


def minimum(a: Size, b: Size) -> Size:
    """Return the smaller of two sizes."""
    if at_least(a, b):
        return b
    if at_least(b, a):
        return a
    operands = frozenset(_operands(min, a) + _operands(min, b))
    return _derived(min, operands, min(low(a), low(b)), min(high(a), high(b)))


def maximum(a: Size, b: Size) -> Size:
    """Return the larger of two sizes."""
    if at_least(a, b):
        return a
    if at_least(b, a):
        return b
    operands = frozenset(_operands(max, a) + _operands(max, b))
    return _derived(max, operands, max(low(a), low(b)), max(high(a), high(b)))


def quotient(a: Size, b: Size) -> Size | None:
    """Return the polynomial that gives `a` when multiplied by `b`, or None if none is found."""
    if b == 0:
        return None
    if not isinstance(a, Symbolic):
        return 0 if a == 0 else a // b if isinstance(b, int) and a % b == 0 else None
    if b not in a.quotients:
        a.quotients[b] = _long_division(a, b)
    return a.quotients[b]


def _long_division(a: Size, b: Size) -> Size | None:
    """Divide by the leading terms, in an order that multiplication keeps."""
    leading = max(_terms(b), key=_monomial_order)
    result: Size = 0
    for _ in range(_MAX_TERMS):
        if a == 0:
            return result
        monomial = max(_terms(a), key=_monomial_order)
        factor, remainder = divmod(_terms(a)[monomial], _terms(b)[leading])
        rest = list(monomial)
        for symbol in leading:
            if symbol not in rest:
                return None
            rest.remove(symbol)
        if remainder:
            return None
        term = _polynomial({tuple(rest): factor})
        a, result = a - term * b, result + term
    return None


def _monomial_order(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [symbol.serial for symbol in monomial]


def floor_divide(a: Size, divisor: int) -> Size:
    """Return `a // divisor`, for a positive divisor."""
    if not isinstance(a, Symbolic):
        return a // divisor
    whole = _polynomial({m: f // divisor for m, f in a.terms.items() if not (m and f % divisor)})
    rest = a - whole * divisor
    least, most = (b if math.isinf(b) else b // divisor for b in (low(rest), high(rest)))
    if least == most:
        return whole + int(least)
    return whole + _derived(operator.floordiv, (rest, divisor), least, most)


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def divide(a: Size, b: Size) -> Size:
    """Return `a / b` rounded towards zero, as Div gives it wherever `b` is not zero."""
    if isinstance(a, int) and isinstance(b, int):
        return _truncated(a, b)
    if (exact := quotient(a, b)) is not None:
        return exact
    if low(b) < 0:
        return _derived(_truncated, (a, b), -math.inf, math.inf)
    if low(a) >= 0 and isinstance(b, int):
        return floor_divide(a, b)
    least = min(low(a), 0)
    if isinstance(b, int) and not math.isinf(least):
        least = _truncated(int(least), b)
    return _derived(_truncated, (a, b), least, max(high(a), 0))


def remainder(a: Size, b: Size) -> Size:
    """Return `a % b`, where `a` is not negative and `b` is positive."""
    rest = a - divide(a, b) * b
    return rest if isinstance(rest, int) else _derived(operator.mod, (a, b), 0, high(b) - 1)


def _first_nonzero(a: int, b: int) -> int:
    return a or b


def nonzero_or(a: Size, b: Size) -> Size:
    """Return `a`, or `b` where `a` is 0, for sizes that are not negative."""
    if a == 0:
        return b
    if low(a) > 0 or b == 0 or _is_zero_with(b, a):
        return a
    return _derived(_first_nonzero, (a, b), min(low(b), 1), max(high(a), high(b)))


def _is_zero_with(size: Size, other: Size) -> bool:
    """Tell whether a size is 0 whenever another is: it is a multiple, or a multiple's quotient."""
    symbol = _symbol(size)
    if symbol is not None and symbol.function is _truncated:
        size = symbol.operands[0]
    terms = _terms(other)
    return len(terms) == 1 and bool(quotient(size, Symbolic(dict.fromkeys(terms, 1))))


def _broadcast(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


def broadcast(a: Size, b: Size) -> Size:
    """Return the size to which two dimensions broadcast, if they can."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for one, other in ((a, b), (b, a)):
        if isinstance(one, int):
            return one
        if not isinstance(other, int) and (low(one) > 1 or _yields_to(other, one)):
            return one
    operands = frozenset(_operands(_broadcast, a) + _operands(_broadcast, b))
    return _derived(_broadcast, operands, min(low(a), low(b)), max(high(a), high(b)))


def _yields_to(a: Size, b: Size) -> bool:
    """Tell whether `a` is 1 whenever `b` is, so that the two can only broadcast to `b`."""
    symbol = _symbol(a)
    if symbol is None or b not in symbol.operands:
        return False
    if symbol.function is min:  # As when a table is sliced to the length of a sequence.
        return all(operand == b or low(operand) >= 1 for operand in symbol.operands)
    return symbol.function is _first_nonzero and symbol.operands[0] == b
