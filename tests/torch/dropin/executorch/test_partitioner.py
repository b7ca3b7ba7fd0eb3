"""ExecuTorch's GroupBasedPartitioner, off against on."""

import random

import pytest

from tests.torch.dropin.passes.pass_graphs import random_module
from tests.torch.dropin.passes.test_partitioner import random_support

upstream = pytest.importorskip("executorch.exir.backend.canonical_partitioners.group_partitioner")

REPLACED = [f"{upstream.__name__}:GroupBasedPartitioner.propose_partitions"]


def case(seed):
    rng = random.Random(seed)
    module = random_module(rng, 50, rng.choice([0, 0.2, 0.6]))
    nodes = list(module.graph.nodes)
    if rng.random() < 0.3:
        rng.shuffle(nodes)
    groups = [nodes[at : at + rng.randint(1, 4)] for at in range(0, len(nodes), rng.choice([4, 9]))]
    return module, random_support(rng, module), rng.random() < 0.5, groups


def test_random_graphs_and_groups_give_the_same_partitions(off_and_on):
    cases = [case(seed) for seed in range(150)]

    def propose():
        return [
            [(each.id, list(each.nodes)) for each in partitioner.propose_partitions()]
            for module, support, singles, groups in cases
            for partitioner in [
                upstream.GroupBasedPartitioner(module, support, singles, node_groups=groups)
            ]
        ]

    stock, fast = off_and_on(propose)
    assert stock == fast and max(map(len, fast)) > 5


def test_the_dependency_viewer_can_still_be_read(off_and_on):
    module = case(0)[0]

    def view():
        viewer = upstream._DependencyViewer(module)
        return [(viewer.upstreams_of(n), viewer.downstreams_of(n)) for n in module.graph.nodes]

    stock, fast = off_and_on(view, may_hand_over=True)
    assert stock == fast
