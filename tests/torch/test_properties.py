"""Random programs with views, writes and random draws give the same folded and unfolded."""

import operator
import random

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

import fastfx
from fastfx.torch.watching.costs import WeightCosts
from tests.torch.helpers import assert_same, history

aten = torch.ops.aten
FUNCTION, METHOD, MODULE = "call_function", "call_method", "call_module"

# Each step takes two 3 by 3 tensors, and gives (op, target, args, kwargs) for a third.
PURE = [
    lambda a, b: (FUNCTION, operator.add, (a, b), {}),
    lambda a, b: (FUNCTION, aten.mul.Tensor, (a, b), {}),
    lambda a, b: (FUNCTION, torch.where, (a.graph.call_method("gt", (a, 0)), a, b), {}),
    lambda a, b: (METHOD, "tanh", (a,), {}),
    lambda a, b: (METHOD, "clone", (a,), {}),
    lambda a, b: (MODULE, "linear", (a,), {}),
    lambda a, b: (FUNCTION, torch.full, ((3, 3), -0.0), {}),
]
VIEWS = [
    lambda a, b: (METHOD, "t", (a,), {}),
    lambda a, b: (METHOD, "contiguous", (a,), {}),
    lambda a, b: (METHOD, "type_as", (a, b), {}),
    lambda a, b: (FUNCTION, aten.reshape, (a, [3, 3]), {}),
    lambda a, b: (FUNCTION, getattr, (a, "data"), {}),
    lambda a, b: (FUNCTION, F.dropout, (a,), {"training": False}),
    lambda a, b: (FUNCTION, operator.getitem, (a.graph.call_method("split", (a, 3)), 0), {}),
    lambda a, b: (MODULE, "identity", (a,), {}),
]
WRITES = [
    lambda a, b: (METHOD, "mul_", (a, 0.5), {}),
    lambda a, b: (FUNCTION, operator.iadd, (a, a.graph.call_method("sin", (b,))), {}),
    lambda a, b: (FUNCTION, torch.cos, (a.graph.call_method("neg", (b,)),), {"out": a}),
    lambda a, b: (FUNCTION, F.elu, (a,), {"inplace": True}),
    lambda a, b: (MODULE, "relu_", (a,), {}),
    lambda a, b: (MODULE, "norm", (a,), {}),
]
DRAWS = [
    lambda a, b: (FUNCTION, torch.rand_like, (a,), {}),
    lambda a, b: (METHOD, "uniform_", (a,), {}),
    lambda a, b: (FUNCTION, F.dropout, (a,), {}),
]


def program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    root = nn.ModuleDict({"linear": nn.Linear(3, 3), "norm": nn.BatchNorm1d(3)})
    root.update({"identity": nn.Identity(), "relu_": nn.ReLU(inplace=True)})
    for name in "abc":
        root.register_buffer(name, torch.randn(3, 3))
    root.register_buffer("tied", root.a.t())
    graph = fx.Graph()
    x = graph.placeholder("x")
    values = [x, *map(graph.get_attr, ["a", "b", "c", "tied", "linear.weight"])]
    for _ in range(rng.randint(3, 14)):
        (steps,) = rng.choices([PURE, VIEWS, WRITES, DRAWS], [8, 5, 2, 1])
        step = rng.choice(steps)(rng.choice(values[-4:]), rng.choice(values))
        values.append(graph.create_node(*step))
    mixed = [graph.call_function(torch.add, (x, value)) for value in rng.sample(values, 3)]
    # A caller may change what it gets, so a program hands out no view of its own state.
    own = rng.choice([node for node in values if node.target in ("tanh", "clone")] or mixed)
    graph.output((mixed, own))
    return fx.GraphModule(root.requires_grad_(False), graph)


@pytest.mark.parametrize(
    "fold", [fastfx.fold_constants, fastfx.freeze, fastfx.split_const_subgraphs]
)
def test_random_programs(fold):
    folded_nodes = 0
    for seed in range(80):
        original, folded = program(seed), fold(program(seed))
        x = torch.randn(3, 3)
        assert_same(history(folded, x), history(original, x))
        folded_nodes += len(folded.report.folded)
    assert folded_nodes > 80


@torch.no_grad()
def test_random_programs_whose_weights_are_dear_to_check(monkeypatch):
    rng, declined = random.Random(0), 0
    monkeypatch.setattr(WeightCosts, "of_check", lambda *_: rng.choice([0, 1 << 16, 1 << 30]))
    for seed in range(200):
        original, subject, x = program(seed), program(seed), torch.randn(3, 3)
        folded = fastfx.fold_constants(subject)
        declined += WeightCosts.reason in folded.report.left.values()
        for _ in range(2):
            assert_same(history(folded, x, calls=2), history(original, x, calls=2))
            for weight in (*original.state_dict().values(), *subject.state_dict().values()):
                weight.data.add_(1)
    assert declined > 40
