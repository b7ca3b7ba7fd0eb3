"""Random programs with views, writes and random draws give the same folded and unfolded."""

import operator
import os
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


def without_grad(a, b):
    with torch.no_grad():
        return a @ b


def attend(a, b):
    return F.scaled_dot_product_attention(a[None], a[None], a[None], attn_mask=b)[0]


# Among these, PyTorch picks kernels by strides and by `requires_grad`.
KERNEL_STEPS = [
    *(torch.matmul, F.linear, attend) * 2,
    without_grad,
    operator.mul,
    lambda a, b: a.tanh(),
    lambda a, b: a.clone(),
    lambda a, b: a.detach(),
    lambda a, b: a.mT,
    lambda a, b: a.transpose(0, 1),
    lambda a, b: a[None],
    lambda a, b: a[0],
    lambda a, b: F.layer_norm(a, a.shape[-1:]),
    lambda a, b: (a * 2).add_(b),
]


class RandomKernels(nn.Module):
    def __init__(self, seed, x):
        super().__init__()
        rng, self.steps = random.Random(seed), []
        self.a, self.b = (nn.Parameter(torch.randn(48, 48) / 7) for _ in range(2))
        self.c = nn.Parameter(torch.randn(2, 48, 48) / 7, requires_grad=rng.random() < 0.5)
        while len(self.steps) < 8:
            count = 4 + len(self.steps)
            self.steps.append((rng.choice(KERNEL_STEPS), *rng.choices(range(count), k=2)))
            try:
                self(x)
            except (RuntimeError, IndexError):
                del self.steps[-1]

    def forward(self, x):
        values = [x, self.a, self.b, self.c]
        for step, first, second in self.steps:
            values.append(step(values[first], values[second]))
        return [x @ value if value.shape == (48, 48) else x.sum() * value for value in values[4:]]


@pytest.mark.parametrize("seed", range(6 * int(os.environ.get("FASTFX_TEST_SCALE", "1"))))
def test_random_programs_freeze_for_each_grad_mode(seed):
    torch.manual_seed(seed)
    x = torch.randn(2, 48, 48)
    program = torch.export.export(RandomKernels(seed, x), (x,))
    results = fastfx.freeze(program), fastfx.simplify(program, exact=True)
    original, *frozen = (each.module() for each in (program, *results))
    for given in x, x.transpose(0, 1).contiguous().transpose(0, 1):
        for mode in torch.no_grad, torch.enable_grad:
            with mode():
                assert_same([each(given) for each in frozen], [original(given)] * 2)
