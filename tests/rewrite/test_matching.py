"""What patterns match, on NumPy graphs."""

import operator

import numpy as np
import pytest

from fastfx.passes import PassManager, rewrite
from fastfx.rewrite import ANY, NoMatch, Rule, RuleError, either
from tests.passes.building import calls, graph_of, module_of

X, Y = np.array([1.0, -2.0, 3.0]), np.array([4.0, 0.5, -6.0])
SUBTRACT = Rule(lambda op, a, b: op.add(a, op.negative(b)), lambda op, a, b: op.subtract(a, b))


def rewritten(body, rules, *inputs, **attributes):
    """Return the calls that are left, having checked that the module gives the same."""
    module = module_of(body, **attributes)
    expected = module(*[x.copy() for x in inputs])
    rewrite(module, rules)
    module.graph.lint()
    np.testing.assert_allclose(module(*[x.copy() for x in inputs]), expected)
    return calls(module)


@pytest.mark.parametrize("add", [np.add, operator.add])
@pytest.mark.parametrize("swapped", [False, True])
def test_commutative_operators_match_in_either_order_and_spelling(add, swapped):
    def body(b, x, y):
        return b(add, *[x, b(operator.neg, y)][:: -1 if swapped else 1])

    assert rewritten(body, SUBTRACT, X, Y) == ["subtract"]


def test_other_operators_keep_their_order():
    rule = Rule(lambda op, a, b: a - (-b), lambda op, a, b: a + b)
    assert rewritten(lambda b, x, y: b(np.subtract, b(np.negative, x), y), rule, X, Y) != ["add"]
    assert rewritten(lambda b, x, y: b(np.subtract, y, b(np.negative, x)), rule, X, Y) == ["add"]


def test_a_failed_condition_tries_the_other_order():
    rule = Rule(lambda op, a, w: a * w, lambda op, a, w: a / (1 / w), lambda w: w.is_constant)
    left = rewritten(lambda b, x: b(np.multiply, b.w, x), rule, X, w=Y)
    assert left == ["truediv", "truediv"]


def test_a_repeated_parameter_binds_one_value():
    rule = Rule(lambda op, a: op.multiply(a, a), lambda op, a: op.square(a))
    assert rewritten(lambda b, x, y: b(np.multiply, x, x), rule, X, Y) == ["square"]
    assert rewritten(lambda b, x, y: b(np.multiply, x, y), rule, X, Y) == ["multiply"]


def test_a_call_that_the_pattern_uses_twice_is_one_node():
    def pattern(op, x):
        e = op.exp(x)
        return e * e

    def twice(b, x):
        e = b(np.exp, x)
        return b(np.multiply, e, e)

    rule = Rule(pattern, lambda op, x: op.exp(x + x))
    assert rewritten(twice, rule, X) == ["add", "exp"]
    apart = rewritten(lambda b, x: b(np.multiply, b(np.exp, x), b(np.exp, x)), rule, X)
    assert apart == ["exp", "exp", "multiply"]


@pytest.mark.parametrize(
    ("literal", "matches"), [(0, True), (0.0, True), (-0.0, False), (1, False)]
)
def test_literals_match_by_value_and_sign(literal, matches):
    rule = Rule(lambda op, x: op.exp(x - 0), lambda op, x: op.exp(x))
    left = rewritten(lambda b, x: b(np.exp, b(np.subtract, x, literal)), rule, X)
    assert (left == ["exp"]) == matches


def test_a_literal_matches_a_constant():
    rule = Rule(lambda op, x: x**2, lambda op, x: op.square(x))
    body = lambda b, x: b(np.power, x, b.w)  # noqa: E731
    assert rewritten(body, rule, X, w=np.array(2.0)) == ["square"]
    assert rewritten(body, rule, X, w=np.array([[2.0]])) == ["power"]


def test_keywords_and_defaults_are_normalized():
    rule = Rule(lambda op, x, k: op.roll(op.roll(x, k), k), lambda op, x, k: op.roll(x, 2 * k))
    by_name = lambda b, x: b(np.roll, b(np.roll, x, shift=1), 1, None)  # noqa: E731
    assert rewritten(by_name, rule, X) == ["roll"]
    with_axis = lambda b, x: b(np.roll, b(np.roll, x, 1, axis=0), 1)  # noqa: E731
    assert rewritten(with_axis, rule, X) == ["roll", "roll"]


def test_a_parameter_binds_none_only_if_that_is_its_default():
    def replacement(op, x, axis):
        return -op.sum(x, axis)

    body = lambda b, x: b("sum", b(np.negative, x))  # noqa: E731
    strict = Rule(lambda op, x, axis: op.sum(-x, axis), replacement)
    assert rewritten(body, strict, X) == ["negative", "sum"]
    optional = Rule(lambda op, x, axis=None: op.sum(-x, axis), replacement)
    assert rewritten(body, optional, X) == ["sum", "neg"]


def test_stars_bind_the_rest_of_a_list_and_the_other_keywords():
    rule = Rule(
        lambda op, a, rest, options: op.stack([op.positive(a), *rest], **options),
        lambda op, a, rest, options: op.stack([a, *rest], **options),
    )
    body = lambda b, x, y: b(np.stack, [b(np.positive, x), y, x], axis=1)  # noqa: E731
    assert rewritten(body, rule, X, Y) == ["stack"]


def test_alternatives_leave_the_others_parameters_none():
    def pattern(op, x, k):
        return either(op.absolute(-x), op.absolute(x * k), op.fabs(-x))

    rule = Rule(pattern, lambda op, x, k: op.fabs(x) if k is None else op.fabs(x) * abs(k))
    assert rewritten(lambda b, x: b(np.fabs, b(np.negative, x)), rule, X) == ["fabs"]
    assert rewritten(lambda b, x: b(np.abs, b(np.multiply, x, -3)), rule, X) == ["fabs", "mul"]


def test_an_output_that_nothing_reads_is_no_use():
    def body(b, x):
        both = b(np.divmod, x, 2)
        b(operator.getitem, both, 0)
        return b(operator.getitem, both, 1)

    rule = Rule(lambda op, a, b: op.divmod(a, b)[1], lambda op, a, b: op.remainder(a, b))
    assert rewritten(body, rule, X) == ["remainder"]


DIVMOD = Rule(
    lambda op, a, b: (op.floor_divide(a, b), op.remainder(a, b)),
    lambda op, a, b: op.divmod(a, b, _outputs=2),
)


@pytest.mark.parametrize("order", [1, -1])
def test_a_pattern_with_several_results(order):
    def body(b, x, y):
        first, second = [b(np.exp, b(f, x, y)) for f in (np.floor_divide, np.remainder)[::order]]
        return b(np.subtract, first, second)

    assert rewritten(body, DIVMOD, X, Y)[:3] == ["divmod", "getitem", "getitem"]


def test_several_results_need_a_place_after_their_inputs_and_before_their_uses():
    rule = Rule(
        lambda op, x, v, w: (x * v, op.hypot(x, w)),
        lambda op, x, v, w: (x / (1 / v), op.sqrt(x * x + w * w)),
    )
    chained = lambda b, x: b(np.hypot, x, b(np.exp, b(np.multiply, x, 2)))  # noqa: E731
    assert rewritten(chained, rule, X) == ["multiply", "exp", "hypot"]

    def late_weight(b, x):
        return b(np.add, b(np.exp, b(np.multiply, x, 2)), b(np.hypot, x, b.w))

    assert "hypot" not in rewritten(late_weight, rule, X, w=Y)


def test_a_condition_sees_inner_values_types_and_constants():
    seen = []

    def condition(op, w, scaled):
        seen.append((w.dtype, w.shape, w.rank, scaled.constant.tolist(), op.root.is_constant))

    rule = Rule(
        lambda op, x, w: x - op.multiply(w, 2, _outputs=["scaled"]), lambda op, x: x, condition
    )
    rewritten(lambda b, x: b(np.subtract, x, b(np.multiply, b.w, 2)), rule, X, w=Y)
    assert seen == [(np.float64, (3,), 1, [8, 1, -12], False)]


def test_a_declined_replacement_leaves_no_node():
    def replacement(op, x):
        op.exp(x)
        raise NoMatch("not today")

    module = module_of(lambda b, x: b(np.sin, x))
    report = rewrite(module, Rule(lambda op, x: op.sin(x), replacement))
    assert not report
    assert calls(module) == ["sin"]
    assert report.declined == {"sin": "sin: not today"}


def test_an_error_in_a_rule_names_it_and_leaves_a_working_module():
    broken = Rule(lambda op, x: op.sin(x), lambda op, x: op.exp(x) + 1 / 0, name="broken")
    module = module_of(lambda b, x, y: b(np.sin, b(np.add, x, b(np.negative, y))))
    with pytest.raises(RuleError, match="broken failed at sin: ZeroDivisionError"):
        rewrite(module, [SUBTRACT, broken])
    assert calls(module) == ["subtract", "sin"]
    np.testing.assert_allclose(module(X, Y), np.sin(X - Y))


def test_a_replacement_may_call_a_function_of_the_users():
    def fused(a, b):
        return a - b

    rule = Rule(lambda op, a, b: a + (-b), lambda op, a, b: op[fused](a, b))
    assert rewritten(lambda b, x, y: b(np.add, x, b(np.negative, y)), rule, X, Y) == ["fused"]


def test_it_is_a_pass():
    graph = graph_of(lambda b, x, y: b(np.add, x, b(np.negative, y)))
    report = PassManager([lambda g: rewrite(g, SUBTRACT)], max_rounds=3, lint=True)(graph)
    assert [run.changed for run in report.runs] == [True, False]
    assert report.subject is graph


@pytest.mark.parametrize(
    "pattern, finish",
    [
        (lambda op, a: op.abs(either(op.negative(a), op.square(a))), lambda b, x: b(np.square, x)),
        (lambda op, a: op.abs(either(op.negative(a), a), **ANY), lambda b, x: b(np.cos, x)),
        (lambda op, a: either(op.abs(op.negative(a)), op.abs(a)), lambda b, x: b(np.cos, x)),
    ],
)
def test_a_match_is_found_after_many_misses(pattern, finish):
    def body(b, x):
        for _ in range(20):
            x = b(np.abs, b(np.sin, x))
        return b(np.abs, finish(b, x))

    rule = Rule(pattern, lambda op, a: op.fabs(a), lambda a: a.node.target is not np.sin)
    assert rewrite(module_of(body), [rule]).uses == {rule.name: 1}


def test_calls_in_a_list_match_after_many_misses():
    def body(b, x):
        for _ in range(20):
            x = b(np.hstack, [b(np.sin, x)])
        return b(np.hstack, [b(np.negative, x)])

    rule = Rule(lambda op, a: op.hstack([op.negative(a)]), lambda op, a: op.negative(a))
    assert rewritten(body, rule, X)[-2:] == ["hstack", "negative"]
