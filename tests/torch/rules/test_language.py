"""Users' own rules on PyTorch graphs of every form."""

import io
import operator

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

import fastfx
from fastfx.passes import rewrite
from fastfx.rewrite import Rule, RuleError, check_rule
from tests.torch.helpers import model
from tests.torch.rules.helpers import calls, in_form, runnable, simplified

SUBTRACT = Rule(lambda op, a, b: op.add(a, op.neg(b)), lambda op, a, b: op.sub(a, b))
X, Y = torch.randn(2, 4), torch.randn(2, 4)


@torch.library.custom_op("fastfx_rules::halve", mutates_args=())
def halve(x: torch.Tensor, times: int = 1) -> torch.Tensor:
    return x / 2**times


halve.register_fake(lambda x, times=1: torch.empty_like(x))


def rewritten(form, forward, rules, *args, **options):
    """Run the pass in place, and return the graph's holder and the report."""
    net = model(forward)
    subject = in_form(form, net, *args, **options)
    report = rewrite(subject, rules)
    subject.graph.lint()
    torch.testing.assert_close(runnable(subject)(*args), net(*args))
    return subject, report


@pytest.mark.parametrize("form", ["traced", "exported", "decomposed"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, y: x + (-y),
        lambda self, x, y: torch.neg(y).add(x),
        lambda self, x, y: torch.add(input=x, other=y.neg(), alpha=1),
        lambda self, x, y: torch.ops.aten.add(x, torch.ops.aten.neg.default(y)),
    ],
)
def test_a_name_matches_every_spelling(form, forward):
    assert calls(rewritten(form, forward, SUBTRACT, X, Y)[0]) == ["sub"]


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_an_argument_that_the_pattern_leaves_out_must_be_its_default(form):
    _, report = rewritten(form, lambda self, x, y: torch.add(x, -y, alpha=2), SUBTRACT, X, Y)
    assert "alpha=2, which the pattern leaves out" in report.why(SUBTRACT)


def test_arithmetic_on_sizes_is_not_taken_for_tensors():
    forward = lambda self, x: x.reshape(x.size(1) + (-x.shape[0]), -1)  # noqa: E731
    assert not rewritten("traced", forward, SUBTRACT, X)[1]


def test_stock_modules_match_and_others_stay_modules():
    net = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4), nn.ReLU(), nn.Tanh())
    traced = fx.symbolic_trace(net)
    rule = Rule(
        lambda op, x, w, b: op.relu(op.linear(x, w, b)),
        lambda op, x, w, b: op._addmm_activation(b, x, op.t(w)),
    )
    assert rewrite(traced, rule)
    assert calls(traced) == ["0", "1", "t", "_addmm_activation", "4"]
    torch.testing.assert_close(traced(X), net(X))


def test_fastfx_graphs_of_torch_calls():
    graph = fastfx.from_fx(fx.symbolic_trace(model(lambda self, x, y: x + F.relu(y).neg())).graph)
    module = fastfx.GraphModule({}, graph)
    assert calls(fastfx.simplify(module, rules=[SUBTRACT])) == ["relu", "sub"]
    assert rewrite(module, SUBTRACT)
    torch.testing.assert_close(module(X, Y), X - Y.relu())


@pytest.mark.parametrize("form", ["traced", "exported"])
@pytest.mark.parametrize("name", [lambda op: op.fastfx_rules.halve, lambda op: op[halve]])
def test_custom_operators_are_matched_and_emitted(form, name):
    rule = Rule(
        lambda op, x, m, n: name(op)(name(op)(x, m), n), lambda op, x, m, n: name(op)(x, m + n)
    )
    subject, _ = rewritten(form, lambda self, x: halve(halve(halve(x), 2)), rule, X)
    assert calls(subject) == ["fastfx_rules::halve"]


def test_an_overload_can_be_named_and_an_unknown_name_is_an_error():
    rule = Rule(lambda op, x, n: op.pow.Tensor_Tensor(x, n), lambda op, x, n: op.exp(op.log(x) * n))
    assert not rewritten("exported", lambda self, x: x**2, rule, X)[1]
    rule = Rule(lambda op, x: op.unregistered.fused(x), lambda x: x)
    with pytest.raises(RuleError, match=r"has an operator 'unregistered\.fused'"):
        rewritten("exported", lambda self, x: x**2, rule, X)


@pytest.mark.parametrize(
    "index", [1, (..., -1), (slice(None), slice(1, None, 2)), (None, 0, ..., None, slice(-2))]
)
def test_indexing_in_a_replacement_leaves_a_program_that_saves(index):
    rule = Rule(lambda op, x: op.sum(op.exp(x)), lambda op, x: op.sum(op.sin(x[index]) ** 2))
    program = in_form("exported", model(lambda self, x: x.exp().sum()), X)
    assert rewrite(program, rule) and "getitem" not in calls(program)
    torch.export.save(program, io.BytesIO())
    torch.testing.assert_close(program.module()(X), (X[index].sin() ** 2).sum())


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_a_pattern_need_not_name_the_flag_for_cudnn(form):
    rule = Rule(lambda op, x, n: op.layer_norm(x, n), lambda op, x, n: op.group_norm(x, 1))
    assert rewritten(form, lambda self, x: F.layer_norm(x, [4]), rule, X)[1]


def test_powers_of_a_number_and_abs():
    rule = Rule(lambda op, x: 2 ** abs(x), lambda op, x: op.exp2(abs(x)))
    assert calls(rewritten("exported", lambda self, x: 2 ** x.abs(), rule, X)[0]) == ["abs", "exp2"]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.rand(4))

    def forward(self, x):
        h = x.sin().float()
        return self.w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def norm(op, x, w, eps):
    return w * (x * op.rsqrt(op.mean(x**2, -1, keepdim=True) + eps))


NORM = Rule(norm, lambda op, x, w, eps: op.rms_norm(x, w.shape, w, eps))


@pytest.mark.parametrize("form", ["exported", "decomposed"])
def test_a_fusion_keeps_the_program_valid_and_its_metadata(form):
    net = Norm()
    program = in_form(form, net, X, dynamic_shapes=({0: torch.export.Dim("batch")},))
    code = program.graph_module.code
    result = fastfx.simplify(program, rules=[NORM])
    assert calls(result) == ["sin", "rms_norm"]
    assert program.graph_module.code == code
    fused = result.graph.output_node().args[0][0]
    assert isinstance(fused.meta["val"].shape[0], torch.SymInt)
    assert {"stack_trace", "nn_module_stack"} <= fused.meta.keys()
    file = io.BytesIO()
    torch.export.save(result, file)
    file.seek(0)
    x = torch.randn(5, 4)
    torch.testing.assert_close(torch.export.load(file).module()(x), net(x))
    with pytest.raises(RuntimeError, match="dtype"):
        result.module()(x.double())


@pytest.mark.parametrize("is_proved", [True, False])
def test_only_a_proved_assertion_goes_with_its_value(is_proved):
    def forward(self, x, y):
        negated = -y
        if is_proved:
            torch.ops.aten._assert_tensor_metadata(negated, dtype=torch.float32)
        else:
            torch._assert_async(negated)
        return x + negated

    program, report = rewritten("exported", forward, SUBTRACT, X, torch.ones(1))
    program.validate()
    assert (bool(report), len(program.graph.nodes)) == (is_proved, 4 if is_proved else 6)


def test_symbolic_sizes_compare_by_proof_and_become_nodes():
    answers = []

    def condition(x):
        rows = x.shape[0]
        answers.append((rows == 2, rows > 100, rows <= 9, rows * 2 == rows + rows, x.shape[1]))
        return True

    rule = Rule(
        lambda op, x: op.flatten(x), lambda op, x: op.reshape(x, [x.shape[0] * 4]), condition
    )
    sizes = ({0: torch.export.Dim("batch", max=9)},)
    program, _ = rewritten("exported", lambda self, x: x.flatten(), rule, X, dynamic_shapes=sizes)
    assert answers == [(False, False, True, True, 4)]
    assert calls(program) == ["sym_size", "mul", "reshape"]
    assert program.module()(torch.ones(7, 4)).shape == (28,)


@pytest.mark.parametrize(
    ("replacement", "reason"),
    [
        (lambda op, x: op.sum(x), "float32[] on cpu, not float32[2, 4]"),
        (lambda op, x: op.to(x, torch.float64), "float64"),
        (lambda op, x: op.mm(x, x), "mm_default fails"),
        (lambda op, x: op.sort(x), "is a tuple"),
        (lambda op, x: op.cos(x, 1, 2), "does not take"),
        (lambda op, x: op.nonzero(x), "depends on data"),
        (lambda op, x: op.t(op.contiguous(op.t(x))), "a later view"),
    ],
)
def test_a_replacement_of_another_type_is_declined(replacement, reason):
    rule = Rule(lambda op, x: op.sin(x), replacement)
    program, report = rewritten("exported", lambda self, x: x.sin().view(-1), rule, X)
    assert reason in report.declined["sin"]
    assert calls(program) == ["sin", "view"]
    program.run_decompositions()


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y.mul_(2),
        torch.rand_like,
        lambda y: y.graph.call_function(torch._C._set_grad_enabled, (False,)),
    ],
)
def test_no_match_spans_a_write_a_draw_or_a_mode(between):
    graph = fx.Graph()
    x, y = (fx.Proxy(graph.placeholder(name)) for name in "xy")
    vars(y)["graph"] = graph
    negated = -y
    between(y)
    graph.output((x + negated).node)
    assert not rewrite(graph, SUBTRACT)


def test_a_real_copy_that_the_caller_gets_stays():
    rule = Rule(lambda op, x: op.contiguous(x), lambda op, x: x)
    _, report = rewritten("exported", lambda self, x: x.t().contiguous(), rule, X)
    assert "the caller would get the memory" in report.why(rule)


def test_a_buffer_that_the_program_updates_is_not_constant():
    def forward(self, x):
        result = x * self.scale
        self.scale.add_(1)
        return result.sin()

    for form in "exported", "decomposed":
        result = fastfx.simplify(in_form(form, model(forward, scale=torch.tensor(1.0)), X)).module()
        torch.testing.assert_close([result(X), result(X)], [X.sin(), (X * 2).sin()])


def test_own_rules_see_the_graph_before_merges_do():
    rule = Rule(
        lambda op, x, w, b: op.relu(op.mm(x, w) + b),
        lambda op, x, w, b: op._addmm_activation(b, x, w),
    )
    net = model(
        lambda self, x: (x.mm(self.w) + self.b).relu(), w=torch.randn(4, 3), b=torch.randn(3)
    )
    assert calls(simplified("exported", net, X, rules=[rule])) == ["_addmm_activation"]


def test_examples_that_were_only_propagated_prove_nothing():
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

    traced = fx.symbolic_trace(model(lambda self, x: x.sin().float().reshape(-1, 4).cos()))
    FakeTensorProp(traced).propagate(X)
    assert fastfx.simplify(traced)(torch.ones(8).double()).shape == (2, 4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backend_takes_rules(dynamic):
    seen = []

    def compiler(module, inputs):
        seen.append(calls(module))
        return module.forward

    drop_one = Rule(lambda op, x: x * 1, lambda x: x)
    net = model(lambda self, x: self.norm(x * self.one), norm=Norm(), one=torch.tensor(1.0))
    see_through = Rule(lambda op, x: op.to(x, torch.float32), lambda x: x)
    options = {"rules": [NORM, see_through, drop_one], "backend": compiler}
    torch.compiler.reset()
    compiled = torch.compile(net, backend="fastfx", options=options, dynamic=dynamic)
    torch.testing.assert_close(compiled(X), net(X))
    net.one.fill_(3)
    torch.testing.assert_close(compiled(X), net(X))
    assert seen == [["mul", "sin", "rms_norm"]]
    compiled(X).sum().backward()
    assert net.norm.w.grad is not None


def test_check_rule():
    assert check_rule(SUBTRACT, lambda x, y: x + (-y), (X, Y)).uses == {"add_neg": 1}
    program = torch.export.export(model(lambda self, x, y: x + (-y)), (X, Y))
    wrong = Rule(lambda op, a, b: a + (-b), lambda op, a, b: op[operator.sub](b, a))
    with pytest.raises(RuleError, match="8 of 8 values differ"):
        check_rule(wrong, program)
    assert calls(program) == ["neg", "add"]
