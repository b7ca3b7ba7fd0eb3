"""Matches that must not be rewritten, whatever the rule says."""

import numpy as np
import pytest

from fastfx.passes import rewrite
from fastfx.rewrite import Rule
from tests.passes.building import calls, module_of

SUBTRACT = Rule(lambda op, a, b: a + op.negative(b), lambda op, a, b: op.subtract(a, b))
DROP_COPY = Rule(lambda op, x: op.copy(x), lambda op, x: x)


def refusal(body, rule, **attributes):
    module = module_of(body, **attributes)
    before = calls(module)
    report = rewrite(module, rule)
    assert not report
    assert calls(module) == before
    return report.why(rule)


@pytest.mark.parametrize(
    "between",
    [
        lambda b, y: b(np.copyto, y, 0),
        lambda b, y: b(np.random.default_rng(0).random),
        lambda b, y: b(print),
    ],
    ids=["write", "draw", "unknown"],
)
def test_no_match_spans_an_effect(between):
    def body(b, x, y):
        negated = b(np.negative, y)
        between(b, y)
        return b(np.add, x, negated)

    assert "comes after negative" in refusal(body, SUBTRACT)


def test_an_effect_before_or_after_a_match_is_no_obstacle():
    def body(b, x, y):
        b(np.copyto, y, 1)
        result = b(np.add, x, b(np.negative, y))
        b(np.copyto, result, y)
        return result

    assert rewrite(module_of(body), SUBTRACT)


def used_twice(b, x, y):
    negated = b(np.negative, y)
    return b(np.add, x, negated), negated


def test_an_inner_value_with_another_use_stops_a_match():
    assert "negative has another use" in refusal(used_twice, SUBTRACT)


def test_a_shared_rule_leaves_the_inner_value():
    module = module_of(used_twice)
    rewrite(module, Rule(lambda op, a, b: a + op.negative(b), lambda op, a, b: a - b, shared=True))
    assert calls(module) == ["negative", "sub"]


def test_a_rule_may_share_only_some_values():
    def pattern(op, a, b):
        return op.add(op.exp(a), op.negative(b, _outputs=["negated"]))

    def body(b, x, reused):
        inner = b(np.exp, x), b(np.negative, x)
        return b(np.add, *inner), inner[reused]

    rule = Rule(pattern, lambda op, a, b: op.exp(a) - b, shared=["negated"])
    assert "exp has another use" in refusal(lambda b, x: body(b, x, 0), rule)
    assert rewrite(module_of(lambda b, x: body(b, x, 1)), rule)


def test_a_write_or_a_draw_is_neither_matched_nor_added():
    body = lambda b, x: b(np.exp, b(np.sin, x, x))  # noqa: E731
    assert "in place" in refusal(body, Rule(lambda op, x: op.sin(x, x), lambda op, x: x))
    writing = Rule(lambda op, x: op.exp(x), lambda op, x: op.exp(x, out=x))
    assert "in the replacement" in refusal(body, writing)
    draw = np.random.default_rng(0).normal
    drawing = Rule(lambda op, x: op[draw](x), lambda op, x: x + 0)
    assert "random" in refusal(lambda b, x: b(draw, x), drawing)


def written_result(b, x):
    fresh = b(np.exp, x)
    b(np.copyto, b(np.ravel, b(np.copy, fresh)), 0)
    return b(np.sum, fresh)


def written_source(b, x):
    fresh = b(np.exp, x)
    saved = b(np.copy, fresh)
    b(np.copyto, fresh, 0)
    return b(np.sum, saved)


def written_other_input(b, x, y):
    saved = b(np.copy, x)
    b(np.copyto, y, 0)
    return b(np.sum, saved)


def returned_beside_source(b, x):
    fresh = b(np.exp, x)
    return fresh, b(np.copy, fresh)


@pytest.mark.parametrize(
    "body",
    [
        written_result,
        written_source,
        written_other_input,
        returned_beside_source,
        lambda b, x: b(np.copy, x),
        lambda b, x: b(np.ravel, b(np.copy, b(np.ravel, x))),
        lambda b, x: b(np.copy, b.w),
    ],
)
def test_a_copy_stays_where_an_alias_would_show(body):
    assert "memory" in refusal(body, DROP_COPY, w=np.ones(2))


@pytest.mark.parametrize(
    "body", [lambda b, x: b(np.exp, b(np.copy, x)), lambda b, x: b(np.copy, b(np.exp, x))]
)
def test_a_copy_goes_where_none_would(body):
    module = module_of(body)
    rewrite(module, DROP_COPY)
    assert calls(module) == ["exp"]


def test_of_two_returned_copies_only_one_goes():
    def body(b, x):
        fresh = b(np.exp, x)
        return b(np.copy, fresh), b(np.copy, fresh)

    module = module_of(body)
    rewrite(module, DROP_COPY)
    assert not np.shares_memory(*module(np.ones(2)))
    assert calls(module) == ["exp", "copy"]


def test_a_view_that_is_written_through_does_not_become_a_copy():
    def body(b, x):
        b(np.copyto, b(np.ravel, x), 0)
        return b(np.sum, x)

    assert "written" in refusal(body, Rule(lambda op, x: op.ravel(x), lambda op, x: op.copy(x)))


def test_two_returned_results_do_not_become_one():
    def replacement(op, x):
        return (op.fabs(x),) * 2

    rule = Rule(lambda op, x: (op.absolute(x), op.hypot(x, 0)), replacement)
    assert "two results" in refusal(lambda b, x: (b(np.absolute, x), b(np.hypot, x, 0)), rule)


def test_a_written_weight_is_not_constant():
    def body(b, x):
        result = b(np.multiply, x, b.w)
        b(np.copyto, b.w, x)
        return result

    rule = Rule(lambda op, x, w: x * w, lambda op, x, w: x / (1 / w), lambda w: w.is_constant)
    assert "condition" in refusal(body, rule, w=np.ones(2))
