"""sympy gives the same expressions with the switch off and on, for sizes and for anything else."""

import operator
import os
import random

import pytest
import sympy
import torch
from sympy.core.parameters import distribute, evaluate
from torch.utils._sympy.functions import FloorDiv, Max, ModularIndexing

from fastfx.torch.dropin.algebra.affine import is_affine

REPLACED = ["sympy.core.relational:Equality.__new__", "sympy.simplify.simplify:simplify"]

SCALE = int(os.environ.get("FASTFX_TEST_SCALE", "1"))
X, Y = sympy.symbols("x y", integer=True, nonnegative=True)
S, U = sympy.Symbol("s", integer=True, positive=True), sympy.Symbol("u", integer=True)


def random_index(rng):
    def variable():
        symbol = rng.choice([X, Y, S, U])
        dividend, divisor = symbol + rng.choice([0, 1]), rng.choice([1, 2, 4, 16, -2])
        divisions = FloorDiv(dividend, divisor), ModularIndexing(dividend, abs(divisor), 8)
        return rng.choice([symbol, symbol, *divisions])

    terms = [rng.choice([1, -1, 2, 3, -8, 16]) * variable() for _ in range(rng.randint(1, 4))]
    return rng.choice([1, -1, 2, 16]) * sum(terms, rng.choice([0, 0, 1, -8]))


def test_sympy_leaves_affine_indices_as_they_are():
    rng = random.Random(0)
    indices = list(filter(is_affine, [random_index(rng) for _ in range(80 * SCALE)]))
    assert len(indices) > 60
    assert [sympy.simplify(index) for index in indices] == indices


@pytest.mark.parametrize(
    "expr",
    [
        X * Y + X,
        sympy.Add(X, X, evaluate=False),
        sympy.Mul(2, X + Y, evaluate=False),
        FloorDiv(4 * X + 2 * Y, 3),
        FloorDiv(X, 1, evaluate=False),
        X + sympy.Symbol("zero", zero=True),
        0.5 * X,
        sympy.Eq(X, Y),
        "x + x",
    ],
    ids=str,
)
def test_anything_else_is_simplified_by_sympy(off_and_on, expr):
    assert not is_affine(expr)
    stock, fast = off_and_on(lambda: [sympy.simplify(each) for each in (expr, 4 * X + Y)])
    assert fast == stock


def test_remembered_results(off_and_on):
    functions = [operator.add, operator.sub, operator.mul, sympy.Eq, sympy.Ne, sympy.Ge, sympy.Lt]
    functions += [Max, sympy.Min, lambda a, b: sympy.expand(a * b)]
    operands = [X, S, 2 * S + 1, U // 2, 1, sympy.Integer(1), 1.0, sympy.Float(1)]

    def work():
        pairs = [(a, b) for a in (X, S + U) for b in operands] * 2
        return [
            sympy.srepr(f(*pair[::way])) for f in functions for pair in pairs for way in (1, -1)
        ]

    stock, fast = off_and_on(work)
    assert fast == stock


def test_options_and_global_parameters_are_honoured(switch):
    for _ in range(2):
        assert (X + X, 2 * (X + Y), sympy.Eq(S, 0)) == (2 * X, 2 * X + 2 * Y, False)
        assert sympy.Eq(S, 0, evaluate=False).is_Relational
        assert sympy.expand(X * (X + Y), mul=False) != sympy.expand(X * (X + Y))
        with evaluate(False):
            assert (X + X).args == (X, X)
        with distribute(False):
            assert (2 * (X + Y)).is_Mul


def test_errors_are_raised_every_time(switch):
    for _ in range(2):
        with pytest.raises(TypeError):
            X + True
        assert X + 1 == 1 + X


def test_instances_of_a_subclass_are_not_shared(switch):
    class Labelled(sympy.Eq):
        pass

    assert Labelled(X, Y) is not Labelled(X, Y)


def test_an_expression_with_shared_subtrees_is_not_walked(installed):
    expr = X
    for _ in range(60):
        expr = expr * S + expr * U
    assert len(expr.args) == 2


def test_unhashable_expressions(switch):
    class Unhashable(sympy.Expr):
        __hash__ = None

    assert type(sympy.Eq(X, Unhashable(), evaluate=False).rhs) is Unhashable


@pytest.mark.filterwarnings("ignore")
def test_dynamo_meets_sympy_as_it_is(off_and_on):
    def work():
        torch.compiler.reset()
        graphs = []

        def function(t):
            return t.sin() * len((X * Y).args)

        torch.compile(function, backend=lambda gm, _: graphs.append(gm.code) or gm)(torch.ones(2))
        return graphs

    stock, fast = off_and_on(work, may_hand_over=True)
    assert fast == stock
