"""A user's own rules on ONNX models."""

import numpy as np
import onnx
import pytest

from fastfx.onnx import simplify
from fastfx.rewrite import NoMatch, Rule, RuleError, check_rule, constant
from tests.onnx.helpers import operators, parse
from tests.onnx.rules.helpers import checked, kinds, normal, reasons

SUBTRACT = Rule(lambda op, a, b: a + -b, lambda op, a, b: a - b, name="subtract")
XZ = {"x": normal(3), "z": normal(3) + 1}


def of_x_and_z(text, **options):
    return parse(f"g (float[n] x, float[n] z) => (float[n] y) {{ {text} }}", **options)


def test_a_rule_applies_in_both_orders_and_in_branches_but_not_to_a_shared_value():
    model = parse("""g (float[3] x, float[3] z, bool c) => (float[3] y, float[3] n) {
        a = Neg(z) b = Add(x, a) d = Neg(b) e = Add(d, z) n = Neg(x) f = Add(e, n)
        y = If(c) <then_branch = t () => (float[3] o) { p = Neg(e) o = Add(f, p) },
                   else_branch = u () => (float[3] q) { q = Relu(f) }>
    }""")
    result, report = checked(model, XZ | {"c": np.array(True)}, rules=[SUBTRACT])
    assert operators(result) == {"Sub": 3, "Neg": 1, "Add": 1, "If": 1, "Relu": 1}
    assert report.rules == {"subtract": 3}


def test_a_match_does_not_span_two_scopes():
    model = parse("""g (float[3] x, float[3] z, bool c) => (float[3] y) {
        n = Neg(z)
        y = If(c) <then_branch = t () => (float[3] o) { o = Add(x, n) },
                   else_branch = u () => (float[3] q) { q = Relu(x) }>
    }""")
    assert not checked(model, XZ | {"c": np.array(True)}, rules=[SUBTRACT])[1].rules


def test_rules_apply_in_functions_but_not_to_an_attribute_of_the_caller():
    model = parse(
        """g (float[2, 2] x) => (float[2, 2] y) { y = local.f<order = [1, 0]>(x, x) }
        <domain: "local", opset_import: ["" : 18]>
        f <order> (a, b) => (r) {
            n = Neg(b) i = Identity(n) s = Add(a, i) t = Transpose<perm: ints = @order>(s)
            u = Transpose(t) v = Add(u, a) r = Transpose<perm: ints = @order>(v)
        }""",
        domains=["local"],
    )
    result, _ = checked(model, {"x": normal(2, 2)}, rules=[SUBTRACT])
    assert kinds(result.functions[0]) == ["Sub", "Transpose", "Transpose", "Add", "Transpose"]


def test_a_rule_may_call_a_function_of_the_model():
    model = parse(
        """g (float[3] x) => (float[3] y) { n = Neg(x) y = local.even(n) }
        <domain: "local", opset_import: ["" : 18]> even (a) => (r) { r = Cos(a) }""",
        domains=["local"],
    )
    rule = Rule(
        lambda op, x: op.even(op.Neg(x), _domain="local"), lambda op, x: op.even(x, _domain="local")
    )
    assert kinds(checked(model, {"x": normal(3)}, rules=[rule])[0]) == ["even"]


def test_a_new_domain_is_imported_and_the_value_keeps_its_type():
    rule = Rule(
        lambda op, x: op.Mul(x, op.Sigmoid(x)),
        lambda op, x: op.QuickGelu(x, alpha=1.0, _domain="com.microsoft"),
    )
    model = of_x_and_z("s = Sigmoid(x) h = Mul(s, x) y = Add(h, z)")
    result, _ = checked(model, XZ, rules=[rule])
    assert kinds(result) == ["QuickGelu", "Add"]
    assert list(result.graph.value_info) == [onnx.helper.make_tensor_value_info("h", 1, ["n"])]


def test_new_values_are_declared_and_the_result_keeps_its_names():
    rule = Rule(lambda op, a, b: op.Exp(a) * op.Exp(b), lambda op, a, b: op.Exp(a + b))
    result, _ = checked(of_x_and_z("a = Exp(x) b = Exp(z) [last] y = Mul(a, b)"), XZ, rules=[rule])
    add, exp = result.graph.node
    assert (exp.name, exp.output) == ("last", ["y"])
    assert onnx.helper.make_tensor_value_info(add.output[0], 1, ["n"]) in result.graph.value_info


@pytest.mark.parametrize("opset", [11, 18])
def test_a_keyword_is_an_attribute_or_an_input_as_the_opset_has_it(opset):
    total = "ReduceSum<axes = [0]>(x)" if opset < 13 else "ReduceSum(x, axes)"
    text = f"g (float[4] x) => (float[1] y) <int64[1] axes = {{0}}> {{ y = {total} }}"
    rule = Rule(
        lambda op, x: op.ReduceSum(x, axes=[0]),
        lambda op, x: op.ReduceMean(x, axes=[0]) * x.shape[0],
    )
    result, _ = checked(parse(text, opset), {"x": normal(4)}, rules=[rule])
    assert kinds(result) == ["ReduceMean", "Mul"]


def test_a_pattern_sees_defaults_and_a_condition_sees_types_and_constants():
    seen = []

    def condition(x, c, alpha):
        seen.append((x.dtype, str(x.shape), c.constant.tolist(), round(alpha, 3)))

    def pattern(op, x, c, alpha):
        return op.LeakyRelu(x * constant(c), alpha=alpha)

    model = of_x_and_z("m = Mul(x, c) y = LeakyRelu(m)", c=np.float32([2]))
    simplify(model, rules=[Rule(pattern, lambda x: x, condition)])
    assert set(map(str, seen)) == {"(dtype('float32'), '(n,)', [2.0], 0.01)"}


def test_a_rule_meets_the_graph_without_no_ops_and_before_built_in_merges():
    rule = Rule(lambda op, x, y: x * op.Reciprocal(y), lambda op, x, y: x * op.Pow(y, -1.0))
    model = of_x_and_z("r = Reciprocal(z) c = Cast<to = 1>(r) y = Mul(x, c)")
    assert kinds(checked(model, XZ, rules=[rule])[0]) == ["Pow", "Mul"]


def test_a_rule_may_have_several_results():
    rule = Rule(
        lambda op, x: (op.Relu(x), op.Neg(x)),
        lambda op, x: op.Split(op.Concat(op.Max(x, 0), x * -1, axis=0), num_outputs=2, _outputs=2),
    )
    model = of_x_and_z("a = Relu(x) b = Neg(x) y = Mul(a, b)")
    assert "Split" in kinds(checked(model, XZ, rules=[rule], skip_rules="all")[0])


def refuse(op, x):
    raise NoMatch("not today")


@pytest.mark.parametrize(
    ("replacement", "reason"),
    [
        (lambda op, x: op.Gelu(x), "opset 18 has no Gelu"),
        (lambda op, x: op.Relu(x, alpha=1), "Relu has no attribute 'alpha' in opset 18"),
        (lambda op, x: op.Relu(x, x), "in this opset the inputs of Relu are X"),
        (lambda op, x: op.Cast(x, to=7), "it would change the type float32 to int64"),
        (lambda op, x: op.Unsqueeze(x, [0]), "it would change the shape (n,) to (1, n)"),
        (refuse, "not today"),
    ],
)
def test_a_replacement_that_would_break_the_model_is_declined(replacement, reason):
    rule = Rule(lambda op, x: op.Erf(x), replacement, name="own")
    result, report = checked(of_x_and_z("y = Erf(x)"), XZ, rules=[rule])
    assert kinds(result) == ["Erf"]
    assert reasons(report) == [f"own: {reason}"]


def test_an_unknown_operator_is_an_error():
    with pytest.raises(RuleError, match="no operator relu: did you mean Relu"):
        simplify(of_x_and_z("y = Relu(x)"), rules=[Rule(lambda op, x: op.relu(x), lambda x: x)])


@pytest.mark.parametrize(
    "replacement",
    [
        lambda op, a, b: op.Div(a, b),
        lambda op, a, b: op.Mul(a, op.Reciprocal(b)),  # A built-in rule undoes this.
    ],
)
def test_rules_that_never_settle_are_stopped_and_named(replacement):
    rule = Rule(lambda op, a, b: op.Div(a, b), replacement, name="restless")
    _, report = checked(of_x_and_z("y = Div(x, z)"), XZ, rules=[rule])
    assert any("never settle" in note and "restless" in note for note in report.notes)


def test_exact_leaves_out_a_rule_that_is_not_marked_and_says_so():
    _, report = checked(of_x_and_z("n = Neg(z) y = Add(x, n)"), rules=SUBTRACT, exact=True)
    assert report.notes == ("these rules are not marked exact, and were not used: subtract",)


def test_check_rule_finds_a_wrong_rule():
    model = of_x_and_z("n = Neg(z) y = Add(x, n)")
    assert check_rule(SUBTRACT, model).uses == {"subtract": 1}
    with pytest.raises(RuleError, match="changes output 0"):
        check_rule(Rule(lambda op, a, b: a + -b, lambda op, a, b: b - a), model, XZ)
