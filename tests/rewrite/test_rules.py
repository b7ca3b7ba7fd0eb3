"""Making rules, their bounds, their report and their numerical check."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import fastfx
from fastfx.passes import rewrite
from fastfx.rewrite import Rule, RuleError, check_rule, either
from tests.passes.building import calls, module_of

X = np.array([0.1, 2.0, 3.3])


def chain(length, *functions):
    def body(b, x):
        for _ in range(length):
            for function in functions:
                x = b(function, x)
        return x

    return module_of(body)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("neg", lambda op: 0), "must be a function"),
        ((lambda op, x: op.neg(x), None), "must be a function"),
        ((lambda: 0, lambda op: 0), "must take `op`"),
        ((lambda op, x: x, lambda op, x: x), "must return a call"),
        ((lambda op, x: None, lambda op, x: x), "must return a call"),
        ((lambda op, x: either(op.neg(x), x), lambda op, x: x), "must return a call"),
        ((lambda op, x, y: op.neg(x), lambda op, x: x), "does not use its parameter 'y'"),
        ((lambda op, x: op.neg(x), lambda op, y: y), "takes `y`, but the pattern binds x"),
        ((lambda op, x: op.neg(x), lambda op, x: x, lambda op, z: z), "condition takes `z`"),
        ((lambda op, *x: op.neg(*x), lambda op: 0), "plain names"),
        ((lambda op, x, y: op.cat(*x, y), lambda op: 0), "must come last"),
        ((lambda op, x, y: (op.neg(x), op.neg(y)), lambda op: 0), "shares nothing"),
        ((lambda op, x: op.neg(x) if x else x, lambda op: 0), "cannot branch"),
        ((lambda op, x: op.neg(x.shape), lambda op: 0), "pattern raised AttributeError"),
        ((lambda op, x: x.exp(), lambda op: 0), r"write op\.exp"),
        ((lambda op, x: op.where(x > 0, x, 0), lambda op: 0), r"as op\.gt"),
        ((lambda a, b: a + b, lambda op: 0), "first parameter is `op`"),
        ((lambda op, x: op.add(x, op.neg), lambda op: 0), "without calling it"),
        ((lambda op, x: [*op.split(x)], lambda op: 0), "_outputs=2"),
    ],
)
def test_a_malformed_rule_is_refused_when_it_is_made(arguments, message):
    with pytest.raises(RuleError, match=message):
        Rule(*arguments)


def test_an_unknown_operator_is_an_error_though_nothing_would_match():
    rule = Rule(lambda op, x: op.relu(x), lambda op, x: x, name="typo")
    with pytest.raises(RuleError, match="in the rule typo: NumPy has no function 'relu'"):
        rewrite(chain(1, np.sin), rule)


@pytest.mark.parametrize(
    ("framework", "name", "message"),
    [
        ("torch", "sigmod", "has an operator 'sigmod': did you mean sigmoid"),
        ("torch", "add.Tensro", "no overload 'Tensro': did you mean Tensor"),
        ("fastfx.onnx", "Matmul", "no operator 'Matmul': did you mean MatMul"),
        ("fastfx.onnx", "FusedThing", "give its _domain="),
    ],
)
def test_a_misspelled_operator_is_an_error_when_the_rule_is_made(framework, name, message):
    pytest.importorskip(framework)
    with pytest.raises(RuleError, match=message):
        Rule(lambda op, x: op[name](x), lambda x: x)


def test_a_name_that_may_yet_get_a_meaning_is_no_error():
    for name in "later.fused", "linalg.norm", "arctan2", "com.example::Fused", "index.own":
        assert Rule(lambda op, x, name=name: op[name](x), lambda x: x).name == name
    program = (
        "import sys; from fastfx.rewrite import Language, Rule\n"
        "Rule(lambda op, x: op.rleu(op.Rleu(x)), lambda x: x)\n"
        "print({'torch', 'onnx', 'numpy'} & set(sys.modules))\n"
        "import fastfx.onnx\n"
        "class Own(Language): ...\n"
        "Rule(lambda op, x: op.Rleu(x), lambda x: x)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_only_rules_are_taken():
    with pytest.raises(TypeError, match="must be a list of"):
        rewrite(chain(1, np.sin), [print])


def test_a_value_cannot_be_kept_for_another_match():
    kept = []

    def replacement(op, x, inner):
        kept.append(inner)
        return op.cos(x if len(kept) == 1 else kept[0])

    rule = Rule(lambda op, x: op.exp(op.sin(x, _outputs=["inner"])), replacement)
    with pytest.raises(RuleError, match="belongs to another match"):
        rewrite(chain(2, np.sin, np.exp), rule)
    with pytest.raises(RuleError, match="only while it runs"):
        -kept[0]


def test_a_replacement_cannot_use_what_it_replaces():
    with pytest.raises(RuleError, match="which it replaces"):
        rewrite(chain(1, np.sin), Rule(lambda op, x: op.sin(x), lambda op: op.cos(op.root)))


def test_long_chains_settle_in_both_directions():
    module = chain(5000, np.absolute)
    twice = Rule(lambda op, x: op.absolute(op.absolute(x)), lambda op, x: op.absolute(x))
    assert not rewrite(module, twice).unsettled
    assert calls(module) == ["absolute"]

    def sines_then_negative(b, x):
        for _ in range(5000):
            x = b(np.sin, x)
        return b(np.negative, x)

    module = module_of(sines_then_negative)
    hoist = Rule(lambda op, x: op.negative(op.sin(x)), lambda op, x: op.sin(op.negative(x)))
    assert not rewrite(module, hoist).unsettled
    assert calls(module)[0] == "negative"


def test_rules_that_never_settle_are_stopped_and_named():
    there = Rule(lambda op, x: op.absolute(x), lambda op, x: op.fabs(x), name="there")
    back = Rule(lambda op, x: op.fabs(x), lambda op, x: op.absolute(x), name="back")
    double = Rule(lambda op, x: op.rint(x), lambda op, x: op.rint(op.rint(x)), name="double")
    fine = Rule(lambda op, x: op.square(x), lambda op, x: x * x, name="fine")
    module = chain(50, np.absolute, np.rint, np.square, np.sin)
    expected = module(X)
    report = rewrite(module, [there, back, double, fine])
    assert sorted(report.unsettled) == ["back", "double", "there"]
    assert report.uses["fine"] == 50
    assert len(calls(module)) < 300
    assert "never settle" in str(report)
    np.testing.assert_array_equal(module(X), expected)


def test_the_report_counts_uses_and_explains_the_nearest_miss_first():
    rule = Rule(lambda op, x: op.log(op.exp(x) + 1), lambda op, x: op.logaddexp(x, 0))
    absent = Rule(lambda op, x: op.tan(x), lambda op, x: x)

    def body(b, x):
        for one in (1, 2):
            x = b(np.log, b(np.add, b(np.exp, b(np.log, x)), one))
        return x

    report = pickle.loads(pickle.dumps(rewrite(module_of(body), [rule, absent])))
    assert report.uses == {"log_add_exp": 1}
    assert report.why(rule).splitlines() == [
        "log_add_exp: used once",
        "  not at log_3: it has 2 where the pattern has 1",
        "  not at log: x is not a call of add",
        "  not at log_2: logaddexp is not a call of add",
    ]
    assert "no node calls" in report.why(absent)


def test_exact_runs_only_exact_rules():
    loose = Rule(lambda op, x: op.square(x), lambda op, x: x**2)
    exact = Rule(lambda op, x: op.absolute(x), lambda op, x: op.fabs(x), exact=True)
    report = rewrite(chain(1, np.square, np.absolute), [loose, exact], exact=True)
    assert report.uses == {"absolute": 1}
    assert "exact=True" in report.why(loose)


def test_check_rule():
    def pattern(op, x):
        return op.exp(op.log(x))

    module = chain(1, np.log, np.exp)
    assert check_rule(Rule(pattern, lambda op, x: op.copy(x)), module, (X,)).uses
    assert calls(module) == ["log", "exp"]
    for rule, message in [
        (Rule(pattern, lambda op, x: -x), "3 of 3 values differ"),
        (Rule(pattern, lambda op, x: op.sum(x)), r"float64\[3\] became float64\[\]"),
        (Rule(pattern, lambda op, x: x * (1 + 1e-9), exact=True), "bits differ"),
        (Rule(pattern, pattern), "never settles"),
        (Rule(lambda op, x: op.exp(op.sin(x)), lambda op, x: x), "log is not a call of sin"),
    ]:
        with pytest.raises(RuleError, match=message):
            check_rule(rule, module, (X,))


def test_endless_arguments_and_foreign_nodes_are_errors():
    endless = []
    endless.append(endless)
    foreign = next(iter(chain(1, np.cos).graph.nodes))
    for argument in endless, foreign:
        module = chain(1, np.sin)
        with pytest.raises(RuleError, match="failed at sin"):
            rewrite(module, Rule(lambda op, x: op.sin(x), lambda op, a=argument: op.stack(a)))
        assert calls(module) == ["sin"]


def test_simplify_takes_numpy_modules_and_folds_what_rules_emit():
    rule = Rule(
        lambda op, x, v, w: x * v * w,
        lambda op, x, v, w: x * (v * w),
        lambda x, v, w: w.is_constant and v.is_constant and not x.is_constant,
    )
    module = module_of(lambda b, x: b(np.multiply, b(np.multiply, x, b.v), b.w), v=X, w=X + 1)
    result = fastfx.simplify(module, rules=[rule])
    assert calls(result) == ["mul"]
    assert result.report.rules.uses == {"mul": 1}
    np.testing.assert_allclose(result(X), module(X))
    assert len(calls(fastfx.simplify(module, rules=[rule], skip=lambda n: "_1" in n.name))) == 2
