"""A monkeypatch of one of PyTorch's functions or tensor methods runs as it would in eager code."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import fastfx
from fastfx.torch.watching.patches import functions_named_by, is_foreign, patched_method
from tests.torch.helpers import assert_same, model, weight

X = torch.linspace(-1, 1, 4)


def plain(self, x):
    return functional.relu(x) + functional.relu(self.w.exp())


def asserting(self, x):
    assert x.dim()
    return plain(self, x)


@pytest.mark.parametrize("forward", [plain, asserting])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (functional, "relu"),
        (torch, "relu"),
        (torch.Tensor, "exp"),
        (nn.Parameter, "exp"),
        (None, "exp"),
    ],
)
@torch.no_grad()
def test_a_wrapper_runs_once_while_it_is_in_place(forward, owner, name):
    module = model(forward, w=weight(4))
    owner, folded = owner or module.w, fastfx.fold_constants(module)
    usual, gain = getattr(owner, name), [2]
    assert_same(folded(X), module(X))
    assert folded.report.folded
    with mock.patch.object(owner, name, lambda *args, **kwargs: usual(*args, **kwargs) * gain[0]):
        assert_same(folded(X), module(X))
        gain[0] = 3
        assert_same(folded(X), module(X))
    assert_same(folded(X), module(X))


def test_nothing_of_pytorchs_own_is_taken_for_a_patch():
    assert patched_method(vars(torch.Tensor), vars(nn.Parameter)) is None
    homes = (functional, torch.functional, torch.Tensor)
    public = [member for home in homes for name, member in vars(home).items() if name[0] != "_"]
    named = {name: home[name] for member in public for home, name in functions_named_by(member)}
    assert "relu" in named and not [name for name in named if is_foreign(named[name])]
