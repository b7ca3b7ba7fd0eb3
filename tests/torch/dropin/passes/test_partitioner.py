"""CapabilityBasedPartitioner proposes and fuses just what PyTorch's own does."""

import copy
import functools
import logging
import operator
import random
import tracemalloc
from unittest import mock

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.utils import fuser_utils

import fastfx
from fastfx.analysis.users import Users
from fastfx.torch.dropin.passes.partitioning import can_fuse
from tests.torch.dropin.passes.pass_graphs import (
    Failure,
    assert_same,
    describe,
    random_module,
    seeds,
    shuffle,
    successes,
)

CALLS = ("call_function", "call_method", "call_module")


def random_support(rng, module, ops=None, asked=None):
    share = rng.choice([0.5, 0.7, 0.85, 0.95])
    chosen = {node for node in module.graph.nodes if rng.random() < share}

    def is_supported(submodules, node):
        if asked is not None:
            asked.append((node.name, list(submodules)))
        return node in chosen and (ops is None or node.op in ops)

    return create_op_support(is_supported)


def listed(partitions):
    return [(type(p), p.id, [(n.name, order) for n, order in p.nodes.items()]) for p in partitions]


def test_the_parts_are_on():
    with fastfx.install():
        assert {"partitioner", "fuser"} <= set(fastfx.status().active)


@pytest.mark.parametrize("vertical", [False, True])
def test_proposals_with_every_option(vertical):
    def scenario(rng):
        module, asked = random_module(rng, 60, rng.choice([0, 0.2, 0.6])), []
        partitioner = CapabilityBasedPartitioner(
            module,
            random_support(rng, module, asked=asked),
            allows_single_node_partition=rng.random() < 0.5,
            non_compute_ops=rng.choice([None, ["_operator.neg", "torch.relu"]]),
            allowed_single_node_partition_ops=rng.choice([None, ["_operator.add", "torch.relu"]]),
            skip_horizontal_fusion=vertical,
        )
        return listed(partitioner.propose_partitions()), asked

    results = assert_same(scenario, seeds(120))
    assert successes(results) == results
    assert max(len(partitions) for partitions, _ in results) > 5


def branching_module(rng):
    """Many short branches, among which PyTorch's vertical fusion now and then misses a cycle."""
    graph = fx.Graph()
    nodes = [graph.placeholder("x")]
    for _ in range(120):
        inputs = [rng.choice(nodes) for _ in range(rng.choice([0, 2, 3]))]
        nodes.append(graph.call_function(torch.stack, (inputs,)))
    graph.output(nodes[-1])
    return fx.GraphModule(nn.Module(), graph)


def test_a_graph_in_which_pytorch_overlooks_a_cycle_is_left_to_it():
    def scenario(rng):
        module = branching_module(rng)
        support = random_support(rng, module, CALLS)
        partitioner = CapabilityBasedPartitioner(module, support, True, skip_horizontal_fusion=True)
        partitions = partitioner.propose_partitions()
        return listed(partitions), can_fuse(Users(module.graph), [p.nodes for p in partitions])

    results = assert_same(scenario, seeds(60), hands_over=True)
    assert {acyclic for _, acyclic in results} == {False, True}


@pytest.mark.parametrize("ops", [CALLS, (*CALLS, "get_attr"), None])
def test_fused_modules(ops):
    def scenario(rng):
        module, events = random_module(rng, 30, late_inputs=ops is not None), []
        module._register_create_node_hook(lambda node: events.append(node.name))
        module._register_erase_node_hook(lambda node: events.append(node.name))
        module._register_replace_node_hook(lambda old, new, user: events.append(new))
        partitioner = CapabilityBasedPartitioner(
            module,
            random_support(rng, module, ops),
            True,
            skip_horizontal_fusion=rng.random() < 0.5,
        )
        assert partitioner.partition_and_fuse(rng.choice(["fused_", "part"])) is module
        return describe(module), events

    results = assert_same(scenario, seeds(40))
    assert len(successes(results)) > (0 if ops is None else len(results) // 2)


def test_fusing_arbitrary_partitions():
    def scenario(rng):
        module = random_module(rng, 12)
        calls = [node for node in module.graph.nodes if node.op in CALLS]
        rng.shuffle(calls)
        partitions = [dict.fromkeys(calls[:3]), calls[rng.choice([2, 3, 3]) : 5]]
        fuser_utils.fuse_by_partitions(module, partitions, always_return_tuple=rng.random() < 0.5)
        return describe(module)

    results = assert_same(scenario, seeds(60))
    assert 0 < len(successes(results)) < len(results)


def model(x):
    low, high = torch.chunk(torch.relu(x) + 1, 2)
    return torch.sin(low * 2).neg() + high


def all_but_sin(submodules, node):
    return node.op in CALLS and node.target is not torch.sin


def partitioner_for(function=model, support=all_but_sin, cls=CapabilityBasedPartitioner):
    return cls(fx.symbolic_trace(function), create_op_support(support), True)


def test_a_fused_module_runs():
    x = torch.linspace(-1, 1, 4)
    with fastfx.install():
        fused = partitioner_for().partition_and_fuse()
    assert [name for name, _ in fused.named_children()] == ["fused_0", "fused_1"]
    assert torch.equal(fused(x), model(x))


def test_an_override_decides_what_is_supported():
    class Picky(CapabilityBasedPartitioner):
        def _is_node_supported(self, node):
            return super()._is_node_supported(node) and node.target is not operator.mul

    def scenario(rng):
        patched = partitioner_for()
        patched._is_node_supported = lambda node: node.target is torch.relu
        return [listed(each.propose_partitions()) for each in (partitioner_for(cls=Picky), patched)]

    [(picky, patched)] = assert_same(scenario)
    assert "mul" not in str(picky)
    assert [nodes for _, _, nodes in patched] == [[("relu", 9)]]


def test_the_dependency_viewer_shows_the_graph_as_it_was():
    def scenario(rng):
        module = random_module(rng)
        viewer = CapabilityBasedPartitioner(module, random_support(rng, module)).dependency_viewer
        nodes = list(module.graph.nodes)
        nodes[-1].args = (None,)
        duplicate = copy.copy(viewer.downstreams)
        assert len(duplicate) == len(viewer.downstreams)
        return [sorted(below.name for below in viewer.downstreams_of(node)) for node in nodes]

    results = assert_same(scenario, seeds(10))
    assert successes(results) == results


def test_an_edited_dependency_viewer_is_obeyed():
    def scenario(rng):
        partitioner = partitioner_for()
        partitioner.dependency_viewer.downstreams.clear()
        return listed(partitioner.propose_partitions())

    assert assert_same(scenario, hands_over=True) != [
        listed(partitioner_for().propose_partitions())
    ]


def test_a_partitioner_outlives_the_switch():
    with fastfx.install():
        made_on = partitioner_for()
    with fastfx.uninstall():
        made_off = partitioner_for()
        expected = listed(made_on.propose_partitions())
    with fastfx.install():
        assert listed(made_off.propose_partitions()) == expected != []


@pytest.mark.parametrize("when", ["before", "between"])
def test_graphs_that_are_unsorted_or_edited_later(when):
    def scenario(rng):
        module = random_module(rng, items=0)
        shuffle(rng, module.graph, when == "before")
        partitioner = CapabilityBasedPartitioner(module, random_support(rng, module))
        if when == "between":
            module.graph.output_node().args = (None,)
            module.graph.eliminate_dead_code(lambda node: node.op not in ("call_function",))
        return listed(partitioner.propose_partitions())

    assert any(successes(assert_same(scenario, seeds(15), hands_over=True)))


def test_a_callback_that_edits_the_graph_is_asked_once_about_each_node():
    def scenario(rng):
        asked = []

        def support(submodules, node):
            asked.append(node.name)
            if node.target is torch.sin:
                node.args = (next(iter(node.graph.nodes)),)
            return all_but_sin(submodules, node)

        return listed(partitioner_for(support=support).propose_partitions()), asked

    assert successes(assert_same(scenario, hands_over=True))


def test_a_callback_that_empties_its_submodules_gets_them_back():
    def scenario(rng):
        seen = []
        support = create_op_support(lambda modules, node: seen.append(modules.pop("act", None)))
        module = fx.symbolic_trace(nn.Sequential())
        module.act = nn.ReLU()
        CapabilityBasedPartitioner(module, support).propose_partitions()
        return [type(each) for each in seen]

    assert assert_same(scenario) == [[nn.ReLU, nn.ReLU]]


def test_errors_are_pytorchs():
    def raising(rng):
        return partitioner_for(support=lambda submodules, node: 1 / 0).propose_partitions()

    def nameless(rng):
        partitioner = partitioner_for()
        list(partitioner.graph_module.graph.nodes)[1].target = functools.partial(torch.relu)
        return partitioner.propose_partitions()

    assert assert_same(raising)[0][0] is ZeroDivisionError
    assert isinstance(assert_same(nameless)[0], Failure)


def test_debug_logging_is_pytorchs(caplog):
    def scenario(rng):
        caplog.clear()
        partitioner_for().propose_partitions()
        return caplog.messages

    logger = logging.getLogger("torch.fx.passes.infra.partitioner")
    with (
        caplog.at_level("DEBUG", logger.name),
        mock.patch.object(logger, "handlers", [caplog.handler]),
    ):
        assert assert_same(scenario, hands_over=True)[0]


def test_a_patched_helper_is_called():
    with fastfx.install(), mock.patch.object(fuser_utils, "validate_partition") as validate:
        partitioner_for().partition_and_fuse()
    assert validate.call_count == 2


def test_an_item_of_two_partitions_is_an_error_where_pytorch_never_returns():
    with fastfx.install():
        partitioner = partitioner_for(lambda x: torch.relu(x)[torch.sin(x)])
        with pytest.raises(RuntimeError, match="getitem belongs with both relu and sin"):
            partitioner.propose_partitions()


@pytest.mark.parametrize("vertical", [False, True])
def test_memory_grows_with_the_graph_and_no_faster(vertical):
    def peak(size):
        rng, graph = random.Random(0), fx.Graph()
        node = graph.placeholder("x")
        for _ in range(size):
            node = graph.call_function(rng.choice([torch.relu, torch.sin]), (node,))
        graph.output(node)
        module, support = fx.GraphModule(nn.Module(), graph), create_op_support(all_but_sin)
        tracemalloc.start()
        try:
            CapabilityBasedPartitioner(
                module, support, True, skip_horizontal_fusion=vertical
            ).propose_partitions()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with fastfx.install():
        assert peak(8000) < 12 * peak(1000)
