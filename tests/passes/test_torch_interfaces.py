"""The passes on exported programs, in PyTorch's PassManager, and on methods of other objects."""

import io
import operator
import queue

import pytest

import fastfx
from fastfx import passes
from tests.passes.building import graph_of

torch = pytest.importorskip("torch")

PASSES = [
    passes.eliminate_common_subexpressions,
    passes.fold_constants,
    passes.eliminate_dead_code,
    passes.sort_topologically,
]
X = torch.linspace(-1, 1, 4)


class Inner(torch.nn.Module):
    def forward(self, x):
        return x.sin() * 2


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()
        self.scale = torch.nn.Buffer(torch.arange(4.0))
        self.calls = torch.nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        y = x.sin() * self.scale.exp() + x.sin() * (self.calls * 2)
        return y + self.inner(x), x.sin(), x[x > 0].sum() + x[x > 0].sum()


def count(subject, name):
    return sum(str(node.target).startswith(f"aten.{name}.") for node in subject.graph.nodes)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("preserved", [(), ("inner",)])
def test_a_program_stays_valid(decompose, preserved):
    program = torch.export.export(Model(), (X,), preserve_module_call_signature=preserved)
    program = program.run_decompositions() if decompose else program
    assert passes.PassManager(PASSES, lint=True)(program).subject is program
    program.validate()
    assert (count(program, "exp"), count(program, "sin")) == (0, 2 + len(preserved))
    file = io.BytesIO()
    torch.export.save(program, file)
    for module in (torch.export.load(file).module(), torch.export.unflatten(program)):
        model = Model()
        for _ in range(2):
            assert all(map(torch.equal, module(X), model(X)))


def test_a_pass_of_ones_own_may_replace_a_programs_output():
    def drop_product(program):
        product = program.graph.output_node().args[0][0]
        product.replace_all_uses_with(product.args[0])

    program = torch.export.export(Inner(), (X,))
    passes.PassManager([drop_product, passes.eliminate_dead_code])(program)
    program.validate()
    assert torch.equal(program.module()(X), X.sin())


def test_the_passes_run_in_pytorchs_pass_manager():
    from torch.fx.passes.infra.pass_manager import PassManager

    for steps in (PASSES, [passes.PassManager(PASSES)]):
        module = torch.fx.symbolic_trace(lambda x: x.sin() + x.sin())
        result = PassManager(steps, steps=3)(module)
        assert result.modified and len(result.graph_module.graph.nodes) == 4


def test_the_gradient_by_a_result_is_kept():
    module = torch.fx.symbolic_trace(lambda x: ((a := x.clone()), (a * 2 + x.clone() * 3).sum()))
    passes.eliminate_common_subexpressions(module)
    a, total = module(X.clone().requires_grad_())
    assert torch.autograd.grad(total, a)[0].tolist() == [2] * 4


@torch.library.custom_op("fastfx_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


OVERLOAD = torch.ops.fastfx_tests.twice.default


@pytest.mark.parametrize("named", [twice, OVERLOAD, OVERLOAD.overloadpacket])
def test_pure_takes_a_custom_operator_in_any_form(named):
    module = torch.fx.symbolic_trace(lambda x: (OVERLOAD(x), x + 1)[1])
    assert not passes.eliminate_dead_code(module)
    assert passes.eliminate_dead_code(module, pure=[named])


def test_a_method_that_tensors_also_have_still_runs_on_another_object():
    def forward(x, sink, seen, order):
        sink.put(x * 2)
        sink.put(x * 2)
        seen.add(1)
        order.sort()
        x.add(1).sort()
        return x.relu()

    module = torch.fx.symbolic_trace(forward)
    passes.PassManager(PASSES)(module)
    sink, seen, order = queue.Queue(), set(), [2, 1]
    module(X, sink, seen, order)
    assert (sink.qsize(), seen, order) == (2, {1}, [1, 2])
    assert "x.add" not in module.code


def test_a_graphs_own_dead_code_elimination_keeps_writes():
    def forward(x):
        x.add_(1)
        torch.neg(x, out=x)
        x.cos()
        return x

    graph = fastfx.from_fx(torch.fx.symbolic_trace(forward).graph)
    assert graph.eliminate_dead_code() is True
    assert [node.name for node in graph.nodes] == ["x", "add_", "neg", "output"]


def test_the_operands_of_a_cond_stay_apart():
    class Choosing(torch.nn.Module):
        def forward(self, x):
            operands = x.sin(), x.sin().t()
            chosen = torch.cond(x.sum() > 0, lambda a, b: a + b, lambda a, b: a - b, operands)
            return chosen + x.cos() * x.cos()

    x = torch.rand(3, 3)
    program = torch.export.export(Choosing(), (x,))
    assert passes.eliminate_common_subexpressions(program)
    assert torch.equal(program.run_decompositions().module()(x), Choosing()(x))


def test_a_module_that_is_passed_in_is_still_converted():
    def forward(x, layer):
        layer.cpu().double()
        x.sin().float()
        return x

    module, layer = torch.fx.symbolic_trace(forward), torch.nn.Linear(1, 1)
    passes.eliminate_dead_code(module)
    module(X, layer)
    assert layer.weight.dtype is torch.float64 and "sin" not in module.code


@pytest.mark.parametrize("same", [operator.is_, torch.ops.aten.is_set_to.default])
def test_equal_values_that_are_compared_by_identity_stay_two(same):
    graph = graph_of(lambda b, x: b(same, b(torch.sin, x), b(torch.sin, x)))
    module = fastfx.GraphModule({}, graph)
    passes.eliminate_common_subexpressions(module)
    assert module(X) is False


@pytest.mark.parametrize("simplify", [False, True])
def test_a_program_with_two_equal_masks_can_still_be_decomposed(simplify):
    class Masking(torch.nn.Module):
        def forward(self, x):
            return x[x > 0].sum() + x[x > 0].mean()

    program = torch.export.export(Masking(), (X,))
    program = fastfx.simplify(program) if simplify else passes.PassManager(PASSES)(program).subject
    assert torch.equal(program.run_decompositions().module()(X), Masking()(X))


@torch.no_grad()
def test_the_query_key_and_value_of_attention_stay_three():
    class Attending(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(64, 2, batch_first=True)

        def forward(self, x):
            return self.attention(x.sin(), x.sin(), x.sin(), need_weights=False)[0]

    model, x = Attending().eval(), torch.randn(2, 5, 64)
    module = torch.fx.symbolic_trace(model)
    assert not passes.eliminate_common_subexpressions(module)
    assert torch.equal(module(x), model(x))


@pytest.mark.parametrize("route", ["graph_module", "backend"])
def test_equal_masks_of_two_tensors_can_still_be_retraced(route):
    class Masking(torch.nn.Module):
        def forward(self, x):
            return x.sin()[x > 0].sum() + x.cos()[x > 0].mean()

    if route == "backend":
        options = {"backend": "aot_eager"}
        module = torch.compile(Masking(), backend="fastfx", options=options, fullgraph=True)
    else:
        program = torch.export.export(Masking(), (X,))
        passes.eliminate_common_subexpressions(program.graph_module)
        module = program.run_decompositions().module()
    with torch.no_grad():
        assert torch.equal(module(X), Masking()(X))
