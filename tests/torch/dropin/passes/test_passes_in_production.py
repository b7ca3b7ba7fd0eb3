"""The drop-in's passes free what they make, and can be interrupted."""

import gc
import operator
import signal
import sys
import weakref

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.split_module import split_module
from torch.fx.passes.tools_common import legalize_graph, stable_topological_sort
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

pytestmark = pytest.mark.usefixtures("installed")


def blocks(count, constant=1):
    graph = fx.Graph()
    x = graph.placeholder("x")
    for _ in range(count):
        y = graph.call_function(operator.add, (x, constant))
        x = graph.call_function(operator.mul, (x, graph.call_function(torch.sin, (y,))))
    graph.output(x)
    return fx.GraphModule(nn.Module(), graph)


def partitioner(module, **options):
    support = create_op_support(lambda _, node: node.target in (operator.add, operator.mul))
    return CapabilityBasedPartitioner(module, support, True, **options)


PATTERN = fx.symbolic_trace(lambda a, b: torch.sin(a + b)).graph
READING_PASSES = {
    "propose": lambda module: partitioner(module).propose_partitions(),
    "vertical": lambda module: partitioner(
        module, skip_horizontal_fusion=True
    ).propose_partitions(),
    "split": lambda module: split_module(module, None, lambda node: 0),
    "legalize": legalize_graph,
    "sort": stable_topological_sort,
    "match": lambda module: SubgraphMatcher(PATTERN).match(module.graph),
}
PASSES = READING_PASSES | {"fuse": lambda module: partitioner(module).partition_and_fuse()}


@pytest.mark.parametrize("name", PASSES)
def test_nothing_is_kept(name):
    constant = float("2.5")
    before = sys.getrefcount(constant)
    module = blocks(20, constant)
    alive = weakref.ref(module.graph)
    assert PASSES[name](module)
    del module
    gc.collect()
    assert alive() is None
    assert sys.getrefcount(constant) == before


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@pytest.mark.parametrize("name", READING_PASSES)
def test_an_interrupt_is_not_swallowed_and_leaves_the_module_usable(name, no_gc_callbacks):
    module = blocks(10_000)
    code, thresholds = module.code, gc.get_threshold()
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 1)
            for _ in range(100):
                PASSES[name](module)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    assert gc.get_threshold() == thresholds
    module.graph.lint()
    assert module.recompile().src == code
