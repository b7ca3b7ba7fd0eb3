"""The effect tables, against operators' schemas and against what operators really do."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import fx

import fastfx
from fastfx.torch.dialect.effects.functions import function_rule
from fastfx.torch.dialect.effects.specs import effect_of


def test_a_seeded_share_of_opinfo_does_only_what_the_tables_say():
    command = [sys.executable, "-m", "tests.torch.dialect.opinfo_sweep", "0.15"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) > 3000


def test_every_declared_write_alias_and_draw_is_known():
    graph, judged = fx.Graph(), 0
    anything = graph.placeholder("anything")
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace not in ("aten", "prims"):
            continue
        operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        arguments = operator._schema.arguments
        node = graph.call_function(operator, (), {each.name: anything for each in arguments})
        effect = effect_of(function_rule(operator), node)
        if effect.unknown or effect.checks:
            continue
        judged += 1
        assert effect.random or torch.Tag.nondeterministic_seeded not in operator.tags, name
        for each in arguments:
            if each.alias_info:
                assert {each.name, "*"} & {*effect.aliases}, name
                assert not each.alias_info.is_write or {each.name, "*"} & {*effect.writes}, name
    assert judged > 2500


@pytest.mark.parametrize(
    "view",
    [
        lambda t: torch.flatten(x=t),
        lambda t: torch.flatten(a=t),
        lambda t: torch._C._nn.flatten_dense_tensors([t]),
        lambda t: t.resize_as(t),
        lambda t: torch.ops.aten.to_dense_backward.default(t, t),
    ],
)
@pytest.mark.filterwarnings("ignore:non-inplace resize")
def test_a_write_through_an_undeclared_view_does_not_reach_a_constant(view):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def forward(self, x):
            doubled = self.weight * 2
            view(doubled).add_(x)
            return doubled + x

    with torch.no_grad():
        folded = fastfx.fold_constants(fx.symbolic_trace(Model()))
        assert [folded(torch.ones(1)).item() for _ in range(2)] == [4, 4]


@pytest.mark.filterwarnings("ignore:cov")
def test_folding_leaves_a_weight_that_cov_may_zero():
    root, graph = {"w": torch.ones(3, 1), "weights": torch.ones(1)}, fx.Graph()
    weights = {"aweights": graph.get_attr("weights")}
    covariance = graph.call_function(torch.cov, (graph.get_attr("w"),), weights)
    graph.output(graph.call_function(torch.add, (graph.placeholder("x"), covariance)))
    fastfx.passes.fold_constants(fx.GraphModule(root, graph))
    assert root["w"].tolist() == [[1]] * 3
