"""The replacements for torch.fx.experimental.const_fold."""

import copy
import keyword

import pytest
import torch
from torch import fx, nn

import fastfx
from tests.torch.helpers import (
    Squared,
    assert_same,
    captured,
    compute_nodes,
    history,
    model,
    operators_run,
    saved_and_loaded,
    weight,
)
from tests.torch.test_folding import PROGRAMS, X, build
from tests.torch.test_lifecycle import CHANGES, fresh


@pytest.mark.parametrize("form", ["symbolic", "make_fx"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_rules_apply(name, form):
    original = captured(form, build(PROGRAMS[name]), X)
    folded = fastfx.split_const_subgraphs(copy.deepcopy(original))
    assert_same(history(folded, X), history(original, X))


@pytest.mark.parametrize("change", [name for name in CHANGES if name != "offload"])
def test_changes_to_the_weights_are_followed(change):
    def outcome(module):
        torch.manual_seed(1)
        with torch.no_grad():
            before = module(fresh(module))
            CHANGES[change](module)
            return before, module(fresh(module)), module(fresh(module))

    original = fx.symbolic_trace(Squared())
    assert_same(outcome(fastfx.split_const_subgraphs(copy.deepcopy(original))), outcome(original))


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.copy, copy.deepcopy, saved_and_loaded])
@torch.no_grad()
def test_the_two_graphs_and_their_attributes(duplicate):
    def forward(self, x, gain=1):
        return (x + self.w.exp() + self.w.size(0)) * gain

    original = model(forward, w=weight(4, 4), _FX_CONST_FOLDED_ATTRS=1)
    folded = duplicate(fastfx.split_const_subgraphs(original))
    assert isinstance(folded, fastfx.FoldedGraphModule) and not folded.has_folding_been_run
    assert (compute_nodes(folded), compute_nodes(folded.const_subgraph_module)) == (3, 2)
    folded.run_folding()
    constants = getattr(folded, folded.fx_const_folded_attrs_name)
    assert_same(tuple(constants), (original.w.exp(), 4))
    assert_same(folded(X, gain=3), original(X, gain=3))
    assert_same(fx.Interpreter(folded).run(X), original(X))
    assert_same(fx.GraphModule(folded, copy.deepcopy(folded.graph))(X), original(X))
    assert "exp" not in operators_run(folded, X)


def test_it_can_be_built_by_hand_from_two_graphs():
    root = model(None, w=weight(4, 4), constant=nn.Parameter())
    constant, graph = fx.Graph(), fx.Graph()
    constant.output(constant.call_function(torch.exp, (constant.get_attr("w"),)))
    graph.output(
        graph.call_function(torch.add, (graph.placeholder("x"), graph.get_attr("constant")))
    )
    assert_same(fastfx.FoldedGraphModule(root, graph, constant, "constant")(X), X + root.w.exp())


@pytest.mark.parametrize("name", ["chain", "signed zeros"])
@torch.no_grad()
def test_it_can_be_compiled_and_exported(name):
    original = build(PROGRAMS[name])
    folded = fastfx.split_const_subgraphs(original)
    assert_same(torch.compile(folded, backend="eager")(X), original(X))
    assert_same(torch.export.export(folded, (X,)).module()(X), original(X))


def test_skipping_looks_into_nested_graphs():
    nested = captured("symbolic", model(lambda self, x: x.exp()))
    outer = captured("symbolic", model(lambda m, x: x + m.nested(m.w), nested=nested, w=weight(4)))
    assert fastfx.split_const_subgraphs(outer).const_subgraph_module is not None
    skipped = fastfx.split_const_subgraphs(outer, lambda node: node.target == "exp")
    assert skipped.const_subgraph_module is None


def test_a_node_declared_impure_stays():
    module = build(lambda self, x: (x.cos(), x + self.w.exp())[1])
    folded = fastfx.split_const_subgraphs(module, is_impure_node=lambda node: node.target == "cos")
    assert [node.name for node in folded.graph.nodes if "call" in node.op] == ["cos", "add"]


@pytest.mark.parametrize("name", ["", "1st", "a.b c", "class", "forward", "__x", "é", "w", "_"])
def test_any_string_gives_a_legal_unused_name(name):
    module = Squared()
    for _ in range(3):
        unique = fastfx.get_unique_attr_name_in_module(module, name)
        assert unique.isidentifier() and not keyword.iskeyword(unique)
        assert not hasattr(module, unique)
        setattr(module, unique, 0)


def test_collisions_take_a_constant_number_of_probes():
    class Counting(nn.Module):
        probes = 0

        def __getattribute__(self, name):
            Counting.probes += name.startswith("c_")
            return super().__getattribute__(name)

    module = Counting()
    for _ in range(1000):
        vars(module)[fastfx.get_unique_attr_name_in_module(module, "c")] = 0
    assert "c_999" in vars(module) and Counting.probes < 4000


def test_a_mode_that_is_baked_in_cannot_be_changed():
    module = build(lambda self, x: x + nn.functional.dropout(self.w.exp(), 0.5, self.training))
    split = fastfx.split_const_subgraphs(module)
    for each in (split, copy.deepcopy(split), saved_and_loaded(split)):
        with pytest.raises(fastfx.FastfxError, match="split with training=False"):
            each.eval().train()
    assert fastfx.split_const_subgraphs(Squared()).train().drop.training


def test_a_replaced_forward_is_refused():
    for module in (Squared(), fx.symbolic_trace(Squared())):
        module.forward = lambda x, inner=module.forward: inner(x) * 2
        with pytest.raises(fastfx.FastfxError, match="cannot be split"):
            fastfx.split_const_subgraphs(module)


@torch.no_grad()
def test_constants_are_computed_after_a_hook_that_writes_to_a_weight():
    original = fx.symbolic_trace(Squared())
    original.register_forward_pre_hook(lambda module, _: (module.w.data.mul_(0.5), None)[1])
    twin = fx.symbolic_trace(copy.deepcopy(original))
    twin._forward_pre_hooks.update(original._forward_pre_hooks)
    assert_same(history(fastfx.split_const_subgraphs(twin), X), history(original, X))


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, saved_and_loaded])
def test_a_random_parametrization_draws_in_the_originals_order(duplicate):
    module = build(lambda self, x: torch.rand_like(x) + self.w.exp())
    both = [captured("symbolic", module), duplicate(fastfx.split_const_subgraphs(module))]
    for each in both:
        nn.utils.parametrize.register_parametrization(each.train(), "w", nn.Dropout())
    assert_same(*(history(each, X) for each in both))
