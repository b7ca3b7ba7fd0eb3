"""Every built-in rule on random models that are built to tempt it, against eager.

All sizes are equal, so that a merge along the wrong dimension still runs.
"""

import os
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastfx
from fastfx.torch.simplifying import RULES
from tests.torch.helpers import assert_same, history
from tests.torch.rules.helpers import in_form, runnable, trained

N = 4
SEEDS = range(24 * int(os.environ.get("FASTFX_TEST_SCALE", "1")))


class Steps(nn.Module):
    """A chain of steps, each from a tensor of shape (N,) * rank to another."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.random, self.parts = random.Random(seed), nn.ModuleList()
        self.rank = 2 + seed % 3
        makers = [self.no_op] * 3 + [self.merge] * 4 + [self.adapter, self.hazard]
        self.steps = [step for _ in range(9) for step in self.random.choice(makers)()]
        self.returned = {self.random.randrange(len(self.steps)) for _ in range(2)}
        trained(self)

    def forward(self, x):
        kept = []
        for number, step in enumerate(self.steps):
            x = step(x)
            if number in self.returned:
                kept.append(x)
        return x, (x.sin() * -0.0 + 0).sin(), *kept

    def pick(self, *options):
        return self.random.choice(options)

    def part(self, module):
        self.parts.append(module)
        return module

    def constant(self, filling=None):
        """Return what reads a number, or a tensor that broadcasts in one of many ways."""
        if self.pick(True, False, False):
            number = self.pick(0.5, 3, -2.0) if filling is None else filling
            return lambda: number
        shape = [1] * self.random.randint(0, self.rank)
        for _ in range(self.pick(0, 1, 1, 1, 2) if shape else 0):
            shape[self.random.randrange(len(shape))] = N
        values = torch.rand(shape) + 0.5 if filling is None else torch.full(shape, float(filling))
        holder = self.part(nn.Module())
        holder.value = nn.Parameter(values)
        return lambda: holder.value

    def layer(self):
        bias, groups = self.pick(True, False), self.pick(1, 1, 2, N)
        kind = self.pick("linear", "product", "convolution", "convolution", "transposed")
        if kind == "product":
            holder = self.part(nn.Linear(N, N))
            return lambda x: x @ holder.weight
        if kind == "linear" or self.rank == 2:
            return self.part(nn.Linear(N, N, bias=bias))
        name = "Conv" + "Transpose" * (kind == "transposed") + f"{self.pick(self.rank - 2, 2)}d"
        return self.part(getattr(nn, name)(N, N, 3, padding=1, groups=groups, bias=bias))

    def norm(self):
        kind = nn.BatchNorm2d if self.rank == 4 else nn.BatchNorm1d
        return self.part(kind(N, affine=self.pick(True, False), eps=self.pick(1e-5, 0.1)))

    def arithmetic(self):
        c = self.constant()
        return self.pick(
            lambda x: x * c(),
            lambda x: c() * x,
            lambda x: x / c(),
            lambda x: x + c(),
            lambda x: x - c(),
            lambda x: c() - x,
            lambda x: torch.add(x, c(), alpha=2),
        )

    def merge(self):
        def neighbours():
            count = self.pick(0, 1, 1, 2)
            return [self.pick(self.norm, self.arithmetic, self.arithmetic)() for _ in range(count)]

        return [*neighbours(), self.layer(), *neighbours(), torch.sin]

    def adapter(self):
        if self.rank == 4 and self.pick(True, False):
            base = nn.Conv2d(N, N, 3, padding=1)
            down = nn.Conv2d(N, 2, 3, **self.pick({"padding": 1}, {"padding": 2, "dilation": 2}))
            up = self.pick(nn.Conv2d(2, N, 1), nn.Conv2d(2, N, 3, padding=1))
        else:
            base, down, up = (
                nn.Linear(N, N),
                nn.Linear(N, 2),
                nn.Linear(2, N, self.pick(True, False)),
            )
        if self.pick(True, True, True, False):
            down.bias = None
        self.parts.extend([base, down, up])
        scale, growth = self.constant(), self.constant()
        between = self.pick(*[lambda x: x] * 4, torch.tanh, lambda x: x.transpose(0, -2))

        def dora(x):
            result = base(x)
            return result + (growth() * (result - base.bias) + up(down(x)) * 2)

        return [self.pick(dora, *[lambda x: base(x) + up(between(down(x))) * scale()] * 2)]

    def no_op(self):
        one, zero, shape = self.constant(1), self.constant(0), [N] * self.rank
        first, second = (self.random.sample(range(self.rank), self.rank) for _ in range(2))
        options = [
            self.part(nn.Dropout()),
            self.part(nn.Identity()),
            lambda x: F.dropout(x, 0.5, False),
            lambda x: torch.native_dropout(x, 0.5, False)[0],
            lambda x: torch.ops.aten.alias(x),
            lambda x: x.to(torch.float32),
            lambda x: x.double().float(),
            lambda x: x.half().float(),
            lambda x: x.clone(),
            lambda x: x.clone(memory_format=torch.contiguous_format).view(-1).view(shape),
            lambda x: x.clone().reshape(-1, N).reshape(shape),
            lambda x: x.flatten().unsqueeze(0).reshape(shape),
            lambda x: x.expand(shape).narrow(0, 0, N),
            lambda x: x[:1].expand(shape),
            lambda x: x.permute(first).permute(second),
            lambda x: x.transpose(0, -1).transpose(-1, 0),
            lambda x: F.pad(x, (0, 0)),
            lambda x: F.pad(x, (1, -1)),
            lambda x: torch.cat([x.contiguous() @ x.contiguous()]).sin(),
            lambda x: torch.cat([x.clone(memory_format=torch.contiguous_format)]),
            lambda x: x * one(),
            lambda x: x / one(),
            lambda x: x + zero(),
            lambda x: x - zero(),
            lambda x: torch.neg(-x),
            lambda x: x * 3 * 0.25,
        ]
        return self.random.sample(options, 3)

    def hazard(self):
        inner = self.pick(*self.no_op(), self.layer())
        after = self.pick(self.norm(), self.arithmetic())

        def write_result(x):
            source = x.sin()
            result = inner(source)
            result = result.contiguous().add_(1)
            return result + source

        def write_source(x):
            source = x.sin()
            result = inner(source)
            source.mul_(2)
            return after(result) + source

        def use_twice(x):
            result = inner(x)
            return after(result) * result.sin()

        return [self.pick(write_result, write_source, use_twice, lambda x: F.dropout(x, 0.5))]


def check(seed):
    """Simplify one model in several forms, and return the rules that were used."""
    model, uses = Steps(seed), Counter()
    x = torch.randn([N] * model.rank)
    inputs = [x, x.transpose(0, 1), torch.randn([2 * N] * model.rank)[(slice(N),) * model.rank]]
    program = in_form("exported", model, x)
    forms = [in_form("traced", model), program, *([program.run_decompositions()] * (seed % 2))]
    for form in forms:
        results = [fastfx.simplify(form, exact=exact) for exact in (False, True)]
        uses.update(results[0].report.rules.uses)
        original, loose, exact = (runnable(each) for each in (form, *results))
        for given in inputs:
            try:
                expected = history(original, given, calls=2)
            except RuntimeError:  # The capture itself took the example's strides for granted.
                continue
            torch.testing.assert_close(
                history(loose, given, calls=2), expected, rtol=2e-3, atol=2e-3
            )
            assert_same(dense(history(exact, given, calls=2)), dense(expected))
    return uses


def dense(values):
    return torch.utils._pytree.tree_map(lambda x: x.flatten().clone(), values)


@pytest.fixture(scope="module")
def uses():
    return {}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_keeps_its_results(seed, uses):
    uses[seed] = check(seed)


def test_the_models_tempt_every_rule(uses):
    used = {name for seed in SEEDS for name in (uses[seed] if seed in uses else check(seed))}
    assert used == {rule.name for rule in RULES}
