"""The passes on torch.fx's own graphs and modules."""

import copy
import operator

import pytest

import fastfx
from fastfx import passes
from fastfx.ir.code.executor import Executor
from tests.passes.building import calls, graph_of

torch = pytest.importorskip("torch")
fx, nn = torch.fx, torch.nn
ALL = [
    passes.sort_topologically,
    passes.eliminate_common_subexpressions,
    passes.fold_constants,
    passes.eliminate_dead_code,
]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.drop, self.relu = nn.Dropout(), nn.ReLU(inplace=True)

    def forward(self, x, log):
        self.linear(x), self.norm(x), self.drop(x), self.relu(log), x.exp()
        log.add_(1), torch.add(x, 1, out=log), nn.functional.dropout(x)
        return self.linear(x) + self.linear(x) + self.drop(x) + self.drop(x)


def test_modules_methods_and_out_keep_their_effects():
    module = fx.symbolic_trace(Layers().requires_grad_(False))
    assert passes.eliminate_dead_code(module)
    assert calls(module)[:6] == ["norm", "drop", "relu", "add_", "add", "dropout"]
    assert passes.eliminate_common_subexpressions(module)
    assert (calls(module).count("linear"), calls(module).count("drop")) == (1, 3)
    assert module.code.count("self.linear(") == 1


def test_the_fold_pass_leaves_trainable_weights_alone():
    graph = graph_of(lambda b, x: b(torch.add, x, b(torch.exp, b.w)), fx.Graph)
    module = fx.GraphModule({"w": nn.Parameter(torch.ones(2))}, graph)
    assert not passes.fold_constants(module)
    assert passes.fold_constants(module.requires_grad_(False))
    assert calls(module) == ["add"] and torch.equal(module(0), torch.ones(2).exp())
    assert list(module.state_dict()) == ["w"]


def test_a_fastfx_module_that_holds_tensors():
    graph = graph_of(lambda b, x: b(operator.add, x, b("exp", b.w)))
    module = fastfx.GraphModule({"w": torch.ones(2)}, graph)
    folded = fastfx.fold_constants(module)
    assert calls(folded) == ["add"] and torch.equal(folded(1), module(1))
    assert passes.fold_constants(module) and torch.equal(folded(1), module(1))


def test_pass_base():
    from torch.fx.passes.infra.pass_base import PassBase, PassResult

    class SinToCos(PassBase):
        def call(self, module):
            module = copy.deepcopy(module)
            nodes = module.graph.find_nodes(op="call_function", target=torch.sin)
            for node in nodes:
                node.target = torch.cos
            return PassResult(module, bool(nodes))

    module = fx.symbolic_trace(lambda x: torch.sin(x) + torch.cos(x))
    report = passes.PassManager([SinToCos(), *ALL], max_rounds=4, lint=True)(module)
    assert report.converged and report.runs[0].name == "SinToCos"
    assert calls(report.subject) == ["cos", "add"] and report.subject(torch.zeros(())) == 2


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.ones(2))

    def forward(self, batch, *, gain):
        return {"y": (batch["a"].sin() - batch["a"].sin() * batch["b"]) * gain + self.w.exp()}


def test_an_exported_module():
    a, b, gain = torch.rand(3, 2)
    module = torch.export.export(Nested(), ({"a": a, "b": b},), {"gain": gain}).module()
    expected = module({"a": a, "b": b}, gain=gain)["y"]
    assert passes.PassManager(ALL, lint=True)(module)
    assert calls(module).count("sin.default") == 1 and "exp.default" not in calls(module)
    assert torch.equal(module({"a": a, "b": b}, gain=gain)["y"], expected)
    result = Executor(module.graph).run(module, ({"b": b, "a": a},), {"gain": gain})
    assert torch.equal(result["y"], expected)


def test_sorting_moves_the_nodes_of_the_same_graph():
    module = fx.symbolic_trace(lambda x: x.sin().cos().tan())
    graph, nodes = module.graph, list(module.graph.nodes)
    nodes[1].prepend(nodes[3])
    assert passes.sort_topologically(module)
    assert module.graph is graph and list(graph.nodes) == nodes == sorted(nodes)


def test_a_frozen_program_keeps_an_input_named_like_a_builtin():
    x = torch.randn(2, 3)
    program = torch.export.export(nn.Linear(3, 3), (x,))
    frozen = fastfx.freeze(program)
    assert frozen.graph_signature.user_inputs == ("input",)
    assert torch.equal(frozen.module()(x), program.module()(x))


def test_repeated_sizes_and_arithmetic_on_inputs_are_merged():
    module = fx.symbolic_trace(lambda x, y: (x + y) * x.size(0) * (x + y) * x.size(0))
    assert passes.eliminate_common_subexpressions(module)
    assert calls(module) == ["add", "size", "mul", "mul", "mul"]


@pytest.mark.parametrize("use", [operator.pow, "__mul__"])
def test_a_number_is_not_inlined_where_torchs_code_would_misread_it(use):
    graph = graph_of(lambda b, x: b(use, b(operator.sub, 1, b(operator.add, 1, 2)), x), fx.Graph)
    expected = fx.GraphModule({}, copy.deepcopy(graph))(2)
    assert passes.fold_constants(graph) and "add" not in calls(graph)
    assert fx.GraphModule({}, graph)(2) == expected
