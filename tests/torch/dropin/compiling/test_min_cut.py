"""The partitioner's minimum cut is the one that networkx finds."""

import math
import random

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch.aot_autograd import make_boxed_func

from fastfx.torch import dropin
from fastfx.torch.dropin.compiling.min_cut import minimum_cut

nx = pytest.importorskip("networkx")


def network(*edges):
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(edges, weight="capacity")
    return graph


def test_random_networks():
    rng, bounded = random.Random(0), 0
    for _ in range(300):
        size = rng.randint(2, 14)
        graph = nx.gnp_random_graph(size, 0.3, seed=rng, directed=True)
        graph.add_edge(size - 1, size - 1)
        for _, _, data in graph.edges(data=True):
            if rng.random() < 0.9:
                data["capacity"] = rng.choice([0, 1, 1, 2.0, 3, 10**9, math.inf])
        try:
            expected = nx.minimum_cut(graph, 0, 1)
            bounded += 1
        except nx.NetworkXUnbounded:
            expected = None
        assert minimum_cut(graph, 0, 1) == expected
    assert 200 < bounded < 300


def test_a_long_chain_is_cut_nearest_to_the_sink():
    chain = network(*((i, i + 1, 5) for i in range(50_000)))
    flow, (_, sink_side) = minimum_cut(chain, 0, 50_000)
    assert (flow, sink_side) == (5, {50_000})


@pytest.mark.parametrize(
    ("capacity", "sink"), [(0.5, 1), (-1, 1), (2**70, 1), (2.0**55, 1), (1, 0), (1, 9)]
)
def test_unusual_networks_are_declined(capacity, sink):
    assert minimum_cut(network((0, 1, capacity)), 0, sink) is None


def test_other_callers_get_networkx():
    stock = nx.minimum_cut
    with dropin.install():
        assert nx.minimum_cut(network((0, 1, 2)), 0, 1, "capacity") == (2, ({0}, {1}))
    assert nx.minimum_cut is stock


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_same_values_are_saved(monkeypatch, dynamic):
    def function(x, w):
        return torch.softmax((x @ w).cos().cos() * x.sigmoid(), -1).sum()

    def work():
        def keep(gm, _):
            graphs.append(gm.code)
            return make_boxed_func(gm)

        torch.compiler.reset()
        graphs, partition = [], partitioners.min_cut_rematerialization_partition
        backend = aot_autograd(fw_compiler=keep, partition_fn=partition)
        inputs = torch.ones(3, 4, requires_grad=True), torch.ones(4, 4, requires_grad=True)
        torch.compile(function, backend=backend, dynamic=dynamic)(*inputs).backward()
        return graphs

    stock = work()
    with dropin.install(verify=True):
        assert work() == stock
    monkeypatch.setattr(nx.algorithms.flow.maxflow, "default_flow_func", None)
    with dropin.install():
        assert work() == stock
