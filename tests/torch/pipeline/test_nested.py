"""Constants inside nested GraphModules and `no_grad` regions."""

import copy
import io
import random

import pytest
import torch
from torch import fx, nn
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.passes.split_module import split_module

import fastfx
from tests.torch.helpers import (
    assert_same,
    captured,
    check_fold,
    history,
    model,
    operators_run,
    saved_and_loaded,
    weight,
)
from tests.torch.test_properties import program

X = torch.linspace(-1, 1, 16).reshape(4, 4)


class Inference(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.v = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 4))

    @torch.no_grad()
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = x @ self.v
        return x.float() @ self.w.exp().t()


def inner_model():
    def forward(self, x, w):
        return self.head(x) + self.v.exp() * w.sin()

    return model(forward, v=nn.Parameter(torch.randn(4, 4)), head=nn.Linear(4, 4))


def outer_model():
    def forward(self, x):
        return self.layers[0](x, w=self.w).tanh()

    layers = nn.ModuleList([captured("symbolic", inner_model())])
    return captured("symbolic", model(forward, layers=layers, w=weight(4, 4)))


@pytest.mark.parametrize("fold", [fastfx.fold_constants, fastfx.freeze])
@pytest.mark.parametrize("grad", [False, True])
def test_a_no_grad_forward_folds_in_either_grad_mode(fold, grad):
    original = captured("export", Inference(), X)
    folded, x = fold(original), X.clone().requires_grad_()
    with torch.set_grad_enabled(grad):
        for module in (folded, copy.deepcopy(folded), saved_and_loaded(folded)):
            assert_same(module(x), original(x))
            assert "exp" not in operators_run(module, x)
            assert torch.is_grad_enabled() == grad
    assert folded.report is folded.report  # The fold is not stale from birth.


def test_a_frozen_program_keeps_its_region_through_saving_and_decomposing():
    original = Inference()
    exported = torch.export.export(original, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    code = exported.graph_module.print_readable(print_output=False)
    frozen = fastfx.freeze(exported)
    assert sorted(frozen.state_dict) == ["_FX_CONST_FOLDED_ATTRS_0", "v"]
    assert exported.graph_module.print_readable(print_output=False) == code
    file = io.BytesIO()
    torch.export.save(frozen, file)
    file.seek(0)
    x = X[:3].clone().requires_grad_()
    for each in (frozen, torch.export.load(file)):
        assert_same(each.module()(x), original(x))
    assert torch.equal(frozen.run_decompositions().module()(x), original(x))


def test_a_weight_that_is_also_read_outside_the_region_gets_its_gradient():
    def forward(self, x):
        with torch.no_grad():
            y = x * self.w.exp()
        return y * self.w.sin()

    original = captured("export", model(forward, w=nn.Parameter(X.clone())), X)
    folded = fastfx.fold_constants(original)
    assert {"exp", "sin"} == set(folded.report.folded)
    assert_same(*(torch.autograd.grad(m(X).sum(), original.w) for m in (folded, original)))


def test_a_view_of_a_weight_that_leaves_the_region_is_made_on_each_call():
    def forward(self, x):
        with torch.no_grad():
            y, view = x * self.v.exp(), self.w.t()
        return y * view

    trainable = model(forward, w=nn.Parameter(X.clone()), v=weight(4, 4))
    original = captured("export", trainable, X)
    folded = fastfx.fold_constants(original)
    assert folded.report.folded == ("exp",)
    with torch.no_grad():
        original.w.add_(1)
    assert_same(folded(X), original(X))


@torch.no_grad()
def test_a_nested_module_folds_and_is_followed():
    original = outer_model()
    nested = original.get_submodule("layers.0")
    folded = check_fold(outer_model, X)
    assert not operators_run(folded, X).keys() & {"exp", "sin"}
    folded = fastfx.fold_constants(original)
    assert_same(fx.GraphModule(folded, folded.graph)(X), original(X))
    changes = [
        lambda: nested.v.data.mul_(2),
        lambda: setattr(nested, "v", weight(4, 4)),
        lambda: setattr(nested, "head", nn.Linear(4, 4)),
        lambda: setattr(nested.head, "bias", weight(4)),
        lambda: nested.register_forward_hook(lambda module, args, result: result + 1),
    ]
    for change in changes:
        change()
        assert_same(folded(X), original(X))


def test_gradients_reach_the_weights_of_a_nested_module():
    original = outer_model()
    v = original.get_parameter("layers.0.v")
    modules = (fastfx.fold_constants(original), original)
    assert_same(*(torch.autograd.grad(module(X).sum(), v) for module in modules))


def test_freezing_keeps_a_nested_module_under_its_name():
    original = outer_model()
    frozen = fastfx.freeze(original)
    kept = ["_FX_CONST_FOLDED_ATTRS_0", "layers.0.head.bias", "layers.0.head.weight"]
    assert sorted(frozen.state_dict()) == kept
    assert_same(history(saved_and_loaded(frozen), X), history(original, X))


@torch.no_grad()
def test_a_nested_module_is_read_as_it_is_when_the_call_gets_there():
    def make():
        inner = model(lambda self, x: x * self.scale + torch.ones(4).exp(), scale=torch.ones(4))
        inner = captured("make_fx", inner, X)
        outer = model(lambda m, x: m.inner(m.first(x)), inner=inner, first=nn.Tanh())
        outer = captured("symbolic", outer)
        name = next(outer.inner.named_buffers())[0]
        outer.first.register_forward_hook(lambda _, __, y: setattr(outer.inner, name, y.amax(0)))
        return outer

    assert "exp" in check_fold(make, X).report.folded


@torch.no_grad()
def test_a_lazy_nested_module_is_followed_when_recompiled():
    original = outer_model()
    eager = original.get_submodule("layers.0")
    original.set_submodule("layers.0", lazy := _LazyGraphModule(eager, eager.graph))
    folded = fastfx.fold_constants(original)
    lazy.graph.find_nodes(op="call_method", target="sin")[0].target = "cos"
    lazy.recompile()
    assert_same(folded(X), original(X))


def test_a_region_that_turns_gradients_on_again_passes_them():
    def region(enabled, body, prepare):
        graph = fx.Graph()
        x, w = graph.placeholder("x"), prepare(graph)
        args = (enabled, graph.get_attr("body"), x, w)
        graph.output(graph.call_function(wrap_with_set_grad_enabled, args))
        return fx.GraphModule({"body": body, "w": nn.Parameter(X.clone())}, graph)

    product = fx.symbolic_trace(lambda x, w: x @ w)
    middle = region(True, product, lambda g: g.call_method("float", (g.placeholder("w"),)))
    original = region(False, middle, lambda g: g.get_attr("w"))
    modules = (fastfx.fold_constants(original), original)
    assert_same(*(torch.autograd.grad(module(X).sum(), original.w) for module in modules))


def test_a_preserved_module_in_a_region_can_still_be_unflattened():
    forward = torch.no_grad()(lambda self, x: self.sub(x) + 1)
    original = model(forward, sub=model(lambda self, x: x * self.w.exp(), w=weight(4, 4)))
    exported = torch.export.export(original, (X,), preserve_module_call_signature=("sub",))
    assert_same(torch.export.unflatten(fastfx.freeze(exported))(X), original(X))


def test_a_frozen_module_in_a_container_is_saved_exactly():
    def forward(self, x):
        return x * self.w.exp() + self.steps.add_(1)

    inner = captured("symbolic", model(forward, w=weight(4, 4), steps=torch.zeros(1)))
    original = captured("symbolic", model(lambda m, x: m.all[0](x), all=nn.ModuleList([inner])))
    loaded = saved_and_loaded(fastfx.freeze(original))
    assert_same(history(loaded, X), history(original, X))


@pytest.mark.parametrize(("target", "folds"), [("layers.0", set()), ("exp", {"sin"})])
def test_skip_sees_the_users_own_nodes_and_is_saved(target, folds):
    original = outer_model()
    nodes = [*original.graph.nodes, *original.get_submodule("layers.0").graph.nodes]
    kept = {node for node in nodes if node.target == target}
    folded = fastfx.fold_constants(original, skip=lambda node: node in kept)
    assert set(folded.report.folded) == set(saved_and_loaded(folded).report.folded) == folds


def nested_program(seed, depth):
    """Cut a random program into consecutive pieces, and call some of them without gradients."""
    rng, module = random.Random(seed), program(seed)
    for level in range(depth):
        nodes = list(module.graph.nodes)
        pieces = dict(zip(nodes, sorted(rng.choices(range(3), k=len(nodes))), strict=True))
        module = split_module(module, module, pieces.__getitem__, keep_original_order=True)
        for call in module.graph.find_nodes(op="call_module"):
            if level == 0 and rng.random() < 0.3:
                with module.graph.inserting_before(call):
                    call.args = (False, module.graph.get_attr(call.target), *call.args)
                call.op, call.target = "call_function", wrap_with_set_grad_enabled
        module.recompile()
    return module


@pytest.mark.parametrize("fold", [fastfx.fold_constants, fastfx.freeze])
@pytest.mark.parametrize("depth", [1, 2])
def test_random_nested_programs(fold, depth):
    folded_nodes = 0
    for seed in range(60):
        original, folded = nested_program(seed, depth), fold(nested_program(seed, depth))
        x = torch.randn(3, 3)
        assert_same(history(folded, x), history(original, x))
        folded_nodes += len(folded.report.folded)
    assert folded_nodes > 40


def test_operands_stay_apart_when_a_rule_removes_the_copy_between_them():
    def forward(self, x):
        y = x.sin()
        return torch.cond(x.sum() > 0, lambda a, b: a + b, lambda a, b: a - b, (y, y * 1))

    simplified = fastfx.simplify(torch.export.export(model(forward), (X,)))
    assert_same(simplified.run_decompositions().module()(X), forward(None, X))
