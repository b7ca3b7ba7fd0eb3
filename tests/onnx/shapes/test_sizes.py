"""Symbolic sizes agree with integers, and prove the equalities that exported models need."""

import operator
import random
from itertools import product

import pytest

from fastfx.onnx.shapes import sizes
from tests.onnx.helpers import seeds
from tests.onnx.shapes.oracle import value_of

A, B = sizes.unknown(name="a"), sizes.unknown(name="b")
SYMBOLS = [symbol for size in (A, B) for (symbol,) in size.terms]


def broadcast(a, b):
    return max(a, b) * (0 not in (a, b)) if a == b or 1 in (a, b) else None


# Each: the function of sizes, that of integers (None where it is undefined), and its domain.
ANY, NATURAL = (lambda a, b: True), (lambda a, b: min(sizes.low(a), sizes.low(b)) >= 0)
OPERATIONS = [
    (operator.add, operator.add, ANY),
    (operator.sub, operator.sub, ANY),
    (operator.mul, operator.mul, ANY),
    (sizes.minimum, min, ANY),
    (sizes.maximum, max, ANY),
    (sizes.divide, lambda a, b: int(a / b) if b else None, lambda a, b: b != 0),
    (sizes.floor_divide, operator.floordiv, lambda a, b: type(b) is int and b > 0),
    (sizes.remainder, operator.mod, lambda a, b: sizes.low(a) >= 0 and sizes.low(b) > 0),
    (sizes.nonzero_or, lambda a, b: a or b, NATURAL),
    (sizes.broadcast, broadcast, NATURAL),
]


@pytest.mark.parametrize("seed", seeds(40))
def test_random_expressions_have_their_values_and_bounds(seed):
    choose = random.Random(seed).choice
    points = list(product(range(5), repeat=2))
    pool = [(A, [a for a, _ in points]), (B, [b for _, b in points])] * 2
    pool += [(n, [n] * len(points)) for n in (-1, 0, 1, 2, 3)]
    for _ in range(40):
        (a, left), (b, right), (symbolic, plain, allows) = map(choose, (pool, pool, OPERATIONS))
        if not allows(a, b):
            continue
        size = symbolic(a, b)
        values = [None if None in pair else plain(*pair) for pair in zip(left, right, strict=True)]
        for point, value, x, y in zip(points, values, left, right, strict=True):
            if value is not None:
                assert value_of(size, dict(zip(SYMBOLS, point, strict=True))) in (value, None)
                assert sizes.low(size) <= value <= sizes.high(size)
                assert x >= y or not sizes.at_least(a, b)
        if all(value is None or abs(value) < 1000 for value in values):
            pool.append((size, values))


def test_equal_sizes_are_proved_equal():
    assert (A + B) * 4 == 4 * B + A * 4
    assert (A + 1) - A == 1
    assert sizes.quotient(24 * A * (A + B), 8 * A + 8 * B) == 3 * A
    assert sizes.floor_divide(2 * A + 3, 2) == A + 1
    assert sizes.floor_divide(A + 1, 2) == sizes.floor_divide(A + 3, 2) - 1
    assert sizes.broadcast(sizes.broadcast(A, B), A) == sizes.broadcast(B, A)
    assert sizes.broadcast(sizes.minimum(A, 512), A) == A


def test_other_sizes_are_not():
    assert sizes.unknown(name="a") != A
    assert sizes.floor_divide(A, 2) * 2 != A
    assert sizes.quotient(A + 1, A) is None
    assert sizes.nonzero_or(A, B) not in (A, B)


def test_a_polynomial_cannot_grow_without_bound():
    size = A + B + 2
    for _ in range(200):
        size = size * size + A
    assert len(size.terms) <= 16
