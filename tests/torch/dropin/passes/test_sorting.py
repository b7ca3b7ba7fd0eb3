"""legalize_graph and stable_topological_sort give the order that PyTorch's own do."""

import pytest
import torch
from torch import fx
from torch.fx.passes.tools_common import legalize_graph, stable_topological_sort

import fastfx
from tests.torch.dropin.passes.pass_graphs import (
    Failure,
    assert_same,
    describe,
    random_module,
    seeds,
    shuffle,
    successes,
)

both = pytest.mark.parametrize("sort", [legalize_graph, stable_topological_sort])


def test_the_part_is_on():
    with fastfx.install():
        assert "sorting" in fastfx.status().active


@both
def test_shuffled_graphs(sort):
    def scenario(rng):
        module = random_module(rng)
        before = module.graph
        shuffle(rng, before, rng.choice([0, 1, 30]))
        assert sort(module) is module
        assert module.graph is not before and module.graph._codegen is before._codegen
        return describe(module), str(before)

    results = assert_same(scenario, seeds(60))
    assert successes(results) == results


def chain():
    module = fx.symbolic_trace(lambda x: (torch.relu(x).neg(), torch.sin(x)))
    return module, {node.name: node for node in module.graph.nodes}


@both
def test_a_cycle_is_pytorchs_error(sort):
    def scenario(rng):
        module, nodes = chain()
        nodes["relu"].args = (nodes["neg"],)
        sort(module)

    [result] = assert_same(scenario)
    assert isinstance(result, Failure) and "relu, neg" in result[1]


@both
@pytest.mark.parametrize("swap", [False, True])
def test_users_edited_by_hand_count(sort, swap):
    def scenario(rng):
        module, nodes = chain()
        nodes["sin"].users[nodes["relu"]] = None
        if swap:
            del nodes["x"].users[nodes["relu"]]
        return [node.name for node in sort(module).graph.nodes]

    assert assert_same(scenario, hands_over=True) == [["x", "sin", "relu", "neg", "output"]]


@both
def test_an_input_from_another_graph(sort):
    def scenario(rng):
        (module, nodes), (_, foreign) = chain(), chain()
        nodes["neg"].args = (foreign["sin"],)
        sort(module)

    assert isinstance(assert_same(scenario)[0], Failure)
