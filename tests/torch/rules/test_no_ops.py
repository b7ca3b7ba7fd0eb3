"""Calls that change nothing go, and those that only seem to stay."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastfx
from tests.torch.helpers import assert_same, history, model
from tests.torch.rules.helpers import calls, in_form, simplified, trained

X = torch.randn(2, 3, 4)


@pytest.mark.parametrize("form", ["exported", "decomposed"])
def test_calls_that_change_nothing_go(form):
    def forward(self, x):
        y = F.dropout(x.sin(), 0.5, False).to(torch.float32).clone()
        y = torch.native_dropout(y, 0.5, False)[0].double().float()
        y = F.pad(y.view(2, 3, 4).expand(2, 3, 4)[:, :5], (0, 0)) * self.ones / 1 - 0
        return torch.neg(-y.permute(2, 0, 1).permute(1, 2, 0)).flatten().view(2, 3, 4).cos()

    result = simplified(form, model(forward, ones=torch.ones(4)), X)
    assert calls(result) == ["sin", "cos"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: (x.long() * 1.0).sin(),
        lambda self, x: x.half().float(),
        lambda self, x: x * 1,
        lambda self, x: (x.sin() * torch.ones(5, 1, 1, 1)).cos(),
        lambda self, x: x.sin().view(torch.int32).reshape(-1),
        lambda self, x: torch.clone(x, memory_format=torch.contiguous_format).view(-1).sin(),
        lambda self, x: x.reshape(-1).reshape(2, 3, 4).view(6, 4).sin(),
        lambda self, x: x.transpose(0, 1).reshape(-1).reshape(3, 2, 4),
        lambda self, x: (x * -0.0 + 0).sin(),
    ],
)
def test_calls_that_only_seem_to_change_nothing_stay(forward):
    program = torch.export.export(model(forward), (X,))
    result = fastfx.simplify(program, exact=True).module()
    for x in X, torch.randn(4, 3, 2).permute(2, 1, 0):
        assert_same(history(result, x), history(program.module(), x))


def test_a_copy_that_resolves_a_conjugate_stays():
    net = model(lambda self, z: torch.view_as_real(z.sin().conj().resolve_conj()).cos())
    assert "clone" in calls(simplified("decomposed", net, torch.randn(3, dtype=torch.cfloat)))


def test_sizes_that_vary_must_be_proved_equal():
    net = model(lambda self, x: x.sin()[:, :6].squeeze(0).reshape(-1, 4).cos())
    sizes = ({1: torch.export.Dim("length", max=6)},)
    result = fastfx.simplify(torch.export.export(net, (X[:1],), dynamic_shapes=sizes))
    assert calls(result) == ["sin", "squeeze", "cos"]


def test_a_module_with_examples_can_be_saved():
    net = trained(nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Dropout(), nn.GELU()))
    result = fastfx.simplify(net, (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert result.report.rules.uses == {"batch_norm_after": 1, "eval_dropout": 1}
    file = io.BytesIO()
    torch.save(result, file)
    file.seek(0)
    x = torch.randn(5, 3, 4)
    torch.testing.assert_close(torch.load(file, weights_only=False)(x), net(x))


def test_preserved_modules_can_still_be_unflattened():
    block = trained(nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Dropout()))
    net = nn.Sequential(block, nn.Dropout()).eval()
    result = fastfx.simplify(in_form("exported", net, X, preserve_module_call_signature=("0",)))
    torch.testing.assert_close(torch.export.unflatten(result)(X), net(X))
