"""A folded module is an instance of the model's class, whatever that class does."""

import warnings

import pytest
import torch
from torch import nn

import fastfx
from tests.torch.helpers import Squared, assert_same, model, operators_run, weight

X = torch.ones(4, 4)


@torch.no_grad()
def test_the_models_own_graph_and_report_come_first():
    module = model(lambda m, x: m.graph @ x @ m.w.exp(), w=weight(4, 4), graph=X * 2, report="mine")
    folded = fastfx.fold_constants(module)
    assert folded.graph is module.graph and folded.report == "mine"
    assert "exp" in folded.fold_report().folded
    assert "exp" not in [node.target for node in folded.fold_graph().nodes]
    assert_same((folded(X), fastfx.freeze(module)(X)), (module(X), module(X)))


@torch.no_grad()
def test_its_forward_can_be_wrapped():
    module = Squared()
    folded, expected = fastfx.fold_constants(module), module(X) * 2
    folded.forward = lambda x, inner=folded.forward: inner(x) * 2
    assert_same((folded(X), module(X)), (expected, expected))
    assert "mm" not in operators_run(folded, X)


@torch.no_grad()
def test_a_forward_that_is_replaced_on_the_model_runs_and_is_reported():
    module = Squared()
    folded = fastfx.fold_constants(module)
    module.forward = lambda x, inner=module.forward: inner(x) * 2
    assert_same(folded(X), module(X))
    assert "replaced on the instance" in folded.report.left["forward"]


def test_no_subclass_is_registered():
    names = []

    class Registered(nn.Module):
        def __init_subclass__(cls, name):
            names.append(name)

    class Named(Registered, name="named"):
        def forward(self, x):
            return -x

    assert_same(fastfx.fold_constants(Named())(X), -X)
    assert names == ["named"]


@torch.no_grad()
def test_slots_are_shared():
    class Slotted(Squared):
        __slots__ = ("gain",)

        def forward(self, x):
            return super().forward(x) * self.gain

    module = Slotted()
    module.gain = 2
    folded = fastfx.fold_constants(module)
    for folded.gain in (3, 4):
        assert module.gain == folded.gain
        assert_same(folded(X), module(X))


@pytest.mark.parametrize("is_first", [False, True])
@torch.no_grad()
def test_a_patch_of_a_graph_modules_own_class_is_followed(is_first):
    module = torch.fx.symbolic_trace(Squared())
    folded = None if is_first else fastfx.fold_constants(module)
    type(module).forward = lambda self, x: x - self.w
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folded = folded or fastfx.fold_constants(module)
    assert_same((folded(X), fastfx.freeze(module, (X,))(X)), (module(X), module(X)))


@pytest.mark.parametrize("calls", [1, 40])
def test_hooks_and_patches_apply_also_while_calls_run_the_original(calls, monkeypatch):
    module = model(lambda self, x: x + 1)
    folded, seen = fastfx.fold_constants(module), []
    for register in (folded.register_forward_hook, nn.modules.module.register_module_forward_hook):
        for _ in range(calls):
            folded(X)
        with register(lambda called, *_: seen.append(called)):
            folded(X)
    assert seen == [folded, folded]
    monkeypatch.setattr(type(folded), "forward", lambda self, x: x + 2)
    assert_same(folded(X), X + 2)
    monkeypatch.undo()
    assert_same(folded(X), X + 1)
    type(module)._call_impl = lambda self, x: x + 3
    assert_same(folded(X), X + 3)


def test_a_folded_graph_module_is_compiled_before_its_first_call():
    module = torch.fx.symbolic_trace(Squared())
    parent = nn.Sequential(fastfx.fold_constants(module))
    assert_same(torch.compile(parent, backend="eager", fullgraph=True)(X), module(X))
