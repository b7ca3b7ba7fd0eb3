"""Parametrizing or pruning a weight of the folded module itself."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fastfx
from tests.torch.helpers import (
    Squared,
    assert_same,
    captured,
    history,
    model,
    operators_run,
    weight,
)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2

    def right_inverse(self, weight):
        return weight / 2


def parametrizing(module):
    yield parametrize.register_parametrization(module, "w", Doubled())
    yield module.parametrizations.w.original.data.add_(1)
    module.w = torch.eye(4)
    yield parametrize.register_parametrization(module, "w", nn.Tanh())
    yield parametrize.remove_parametrizations(module, "w")


def pruning(module):
    yield prune.l1_unstructured(module, "w", 0.5)
    yield module.w_orig.data.add_(1)
    yield prune.remove(module, "w")


@pytest.mark.parametrize("steps", [parametrizing, pruning])
@pytest.mark.parametrize("form", ["module", "symbolic"])
@pytest.mark.parametrize("fold", [fastfx.fold_constants, fastfx.split_const_subgraphs])
def test_each_step_gives_what_the_original_does(fold, form, steps):
    module, x = Squared(), torch.randn(4, 4)
    original, folded = captured(form, module), fold(captured(form, module))
    for _ in zip(steps(original), steps(folded), strict=True):
        with torch.no_grad():
            assert_same(folded(x), original(x))
        gradients = [torch.autograd.grad(m(x).sum(), [*m.parameters()]) for m in (folded, original)]
        assert_same(*gradients)
    with torch.no_grad():
        folded(x)
        assert "mm" not in operators_run(folded, x)


@pytest.mark.parametrize("fold", [fastfx.fold_constants, fastfx.split_const_subgraphs])
def test_a_weight_that_changes_when_read_is_read_once(fold):
    module = model(lambda self, x: x @ self.w + self.w.exp(), w=weight(16, 16))
    histories = []
    for subject in (captured("symbolic", module), fold(captured("symbolic", module))):
        torch.manual_seed(3)
        parametrizations.spectral_norm(subject.train(), "w")
        histories.append(history(subject, torch.ones(16)))
    assert_same(*histories)


class Noisy(nn.Module):
    def forward(self, weight):
        return weight + torch.rand_like(weight)


@pytest.mark.parametrize("target", ["w", "v", "layer.bias"])
def test_a_parametrization_draws_in_the_originals_order(target):
    def forward(self, x):
        folded = self.layer.bias if "." in target else self.w
        return torch.rand_like(x) * 2 + self.v + folded.exp()

    module = model(forward, v=weight(4), w=weight(4), layer=nn.Linear(4, 4))
    path, _, name = target.rpartition(".")
    histories = []
    for fold in (lambda traced: traced, fastfx.split_const_subgraphs):
        subject = fold(captured("symbolic", module))
        parametrize.register_parametrization(subject.get_submodule(path), name, Noisy())
        histories.append(history(subject, torch.ones(4)))
    assert_same(*histories)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_parametrization_deep_down_is_seen_after_a_call(is_replaced):
    def forward(self, x):
        return torch.rand_like(x) * 2 + self.layers[0].bias.exp()

    module, histories = model(forward, layers=nn.Sequential(nn.Linear(4, 4))), []
    for fold in (lambda traced: traced, fastfx.split_const_subgraphs):
        subject = fold(captured("symbolic", module))
        subject(torch.ones(4))
        if is_replaced:
            subject.layers = captured("module", module.layers)
        parametrize.register_parametrization(subject.get_submodule("layers.0"), "bias", Noisy())
        histories.append(history(subject, torch.ones(4)))
    assert_same(*histories)
