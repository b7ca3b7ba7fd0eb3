"""Rules in the bodies of `cond`, `while_loop`, `map`, `scan` and `no_grad` regions."""

import copy

import pytest
import torch
from torch import fx, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

import fastfx
from fastfx.rewrite import Rule
from tests.torch.helpers import model, weight
from tests.torch.pipeline.test_frozen import reloaded
from tests.torch.rules.helpers import runnable, trained

X = torch.linspace(0.1, 1, 12).reshape(3, 4)
SUBTRACT = Rule(lambda op, a, b: a + (-b), lambda op, a, b: a - b, name="subtract")
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def code(subject):
    root = getattr(subject, "graph_module", subject)
    return "".join(each.code for each in root.modules() if isinstance(each, fx.GraphModule))


def assert_agrees(result, module):
    for x in X, -X:
        torch.testing.assert_close(runnable(result)(x), runnable(module)(x))


def layers(forward):
    return trained(model(forward, linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), w=weight(4)))


@pytest.fixture(scope="module")
def every_kind():
    def forward(self, x):
        def inner(x):
            return torch.cond(x.max() > 0, lambda x: self.norm(self.linear(x)), torch.sin, (x,))

        y = torch.cond(x.sum() > 0, inner, lambda x: x + (-self.w), (x,))
        _, y = while_loop(
            lambda i, y: i < 2,
            lambda i, y: (i + 1, self.linear(y) * 2 + (-x)),
            (torch.tensor(0), y),
        )
        y = map_rows(lambda row: row + (-self.w), y)
        return scan(lambda total, row: (total + (-row), row * 2), torch.zeros(4), y)

    with torch.no_grad():
        return torch.export.export(layers(forward), (X,))


@pytest.mark.parametrize("form", ["program", "module"])
def test_simplify_enters_each_kind_and_folds_the_merged_weights(every_kind, form):
    subject = every_kind if form == "program" else every_kind.module()
    before = code(subject)
    result = fastfx.simplify(subject, rules=[SUBTRACT])
    assert result.report.rules.uses == {"subtract": 4, "batch_norm_after": 1, "scale_after": 1}
    assert not {"neg", "batch_norm", "sqrt"} & set(code(result).replace(".", " ").split())
    state = result.state_dict if form == "program" else result.state_dict()
    assert not any(name.startswith(("norm", "linear")) for name in state)
    assert code(subject) == before
    assert_agrees(reloaded(result) if form == "program" else result, every_kind)


def test_the_pass_leaves_a_body_that_another_module_shares(every_kind):
    module, before = every_kind.module(), code(every_kind)
    assert fastfx.passes.rewrite(module, SUBTRACT).uses == {"subtract": 4}
    assert "neg" not in code(module) and code(every_kind) == before
    assert_agrees(module, every_kind)


def test_the_backend_enters_bodies():
    def forward(self, x):
        equal = (x.sin(), x.sin())
        return torch.cond(x.sum() > 0, lambda a, b: a + (-b * self.w), torch.maximum, equal)

    seen = []

    def spy(graph, inputs):
        seen.append(code(graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    rule = Rule(lambda op, a, b: -a * b, lambda op, a, b: -(a * b))
    module, options = layers(forward), {"rules": [rule, SUBTRACT], "backend": spy}
    assert_agrees(torch.compile(module, backend="fastfx", options=options), module)
    assert "sub" in seen[0] and "neg" not in seen[0]


def test_a_body_never_returns_its_input_and_gets_no_operand_twice():
    def forward(self, x):
        def same(a, b):
            y = a.cos()
            return a * 1, y, y * 1

        operands = (x.sin(), x.sin())
        return torch.cond(x.sum() > 0, same, lambda a, b: (b.clone(), a + b, a * b), operands)

    program = torch.export.export(model(forward), (X,))
    assert_agrees(fastfx.simplify(program).run_decompositions(), program)


def test_strides_are_kept_on_the_way_into_a_body_and_out():
    def forward(self, x):
        flipped = torch.cond(
            x.sum() > 0, lambda x: x.view(-1) + 1, lambda x: x.view(-1) + 2, (x.exp(),)
        )
        return flipped + torch.cond(x.sum() > 0, torch.exp, torch.sin, (x,)).view(-1)

    def transposed(op, x):
        return op.t(op.clone(op.t(op.pow(torch.e, x)), memory_format=torch.contiguous_format))

    program = torch.export.export(model(forward), (X,))
    report = fastfx.passes.rewrite(program, Rule(lambda op, x: op.exp(x), transposed))
    assert report.declined.keys() == {"exp", "true_graph_1.exp"} and not report


@pytest.mark.parametrize("region", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_control_flow_in_a_region(region):
    def forward(self, x):
        with region():
            y = torch.cond(x.sum() > 0, lambda x: x + (-self.w), torch.sin, (x,))
        return y * 2

    with torch.enable_grad():
        program = torch.export.export(layers(forward), (X,))
    uses = {"subtract": 1} if region is torch.no_grad else {}
    result, edited = fastfx.simplify(program, rules=[SUBTRACT]), program.module()
    assert result.report.rules.uses == fastfx.passes.rewrite(edited, SUBTRACT).uses == uses
    for each in result, edited:
        assert ("neg" in code(each)) == (not uses)
        assert_agrees(each, program)


def branching(body, **attributes):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: body(self, x), torch.sin, (x,))

    return torch.export.export(trained(model(forward, **attributes)), (X,))


def test_a_weight_that_moved_out_of_a_body_can_be_unflattened():
    program = branching(lambda m, x: x @ m.w.t() * 3, w=weight(4, 4))
    result = fastfx.simplify(program)
    assert result.report.rules.uses == {"scale_after": 1}
    assert_agrees(torch.export.unflatten(result), program)


def test_a_shared_body_gets_the_weights_of_each_call():
    module = branching(lambda m, x: m.linear(x) * 2, linear=nn.Linear(4, 4)).module()
    module.other = nn.Parameter(weight(4, 4))
    graph, output = module.graph, module.graph.output_node()
    (call,) = graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond)
    with graph.inserting_before(output):
        other = graph.get_attr("other")
        second = graph.node_copy(call, lambda n: other if n.target == "linear.weight" else n)
        first = output.args[0][0]
        total = graph.call_function(torch.add, (first, graph.node_copy(first, lambda _: second)))
    output.replace_input_with(first, total)
    module.recompile()
    result = fastfx.simplify(module)
    assert result.report.rules.uses == {"scale_after": 2}
    assert_agrees(result, module)


def test_skip_and_the_size_limit_hold_in_a_body():
    def body(self, x):
        return (self.linear(x) * 2).sum(1, keepdim=True) + self.linear.weight[0] + x

    program = branching(body, linear=nn.Linear(4, 2000))
    declined = fastfx.simplify(program).report.rules.declined
    assert "computed on every call" in declined["true_graph_0.mul"]
    assert fastfx.simplify(program, size_limit=2 << 20).report.rules.uses == {"scale_after": 1}
    (own,) = [node for node in program.graph_module.true_graph_0.graph.nodes if node.name == "mul"]
    assert not fastfx.simplify(program, size_limit=2 << 20, skip=lambda n: n is own).report.rules


def test_a_weight_that_is_written_is_no_constant_in_a_body():
    def forward(self, x):
        self.gain.add_(1)
        return torch.cond(x.sum() > 0, lambda x: self.linear(x) * self.gain, torch.sin, (x,))

    module = model(forward, linear=nn.Linear(4, 4), gain=torch.ones(4))
    assert_agrees(
        fastfx.simplify(torch.export.export(copy.deepcopy(module), (X,))).module(), module
    )


def test_no_merge_in_a_body_whose_result_is_compared():
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x * 0.1 * 3, torch.sin, (x,)).floor()
        return while_loop(lambda y: y.sum() < 9, lambda y: (y.abs() * 0.7 * 3 + 1,), (y,))

    report = fastfx.simplify(torch.export.export(model(forward), (X,))).report.rules
    assert report.declined.keys() == {"true_graph_0.mul_1", "while_loop_body_graph_0.mul_1"}


def test_a_merge_in_a_loop_whose_result_is_returned():
    def forward(self, x):
        def step(i, y):
            return i + 1, self.norm(self.linear(y))

        return while_loop(lambda i, y: i < 2, step, (torch.tensor(0), x))[1]

    original = layers(forward)
    simplified = fastfx.simplify(torch.export.export(original, (X,)))
    assert simplified.report.rules.uses["batch_norm_after"] == 1
    torch.testing.assert_close(simplified.module()(X), original(X))
