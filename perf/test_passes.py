"""fastfx.passes and the executor against PyTorch's counterparts, with the switch off."""

from functools import partial

import numpy as np
import torch
from torch import fx
from torch._functorch.compile_utils import fx_graph_cse
from torch.fx.passes.tools_common import stable_topological_sort

import fastfx
from fastfx import passes
from perf.graphs import mixed, residual
from perf.setups import on

SIZE = 10_000
X = torch.linspace(-1, 1, 16).reshape(4, 4)


def in_place(step):
    def work(module):
        step(module)
        module(X)
        return module.graph

    return work


def targets(graph):
    return [node.target for node in graph.nodes]


def test_common_subexpressions(race):
    def stock(module):
        module.graph = fx_graph_cse(module.graph)

    build = partial(residual, SIZE)
    race(
        "passes.eliminate_common_subexpressions",
        "fx_graph_cse",
        on(build, in_place(stock)),
        on(build, in_place(passes.eliminate_common_subexpressions)),
        targets,
    )


def test_dead_code(race):
    def half_dead():
        module = residual(SIZE)
        module.graph.output_node().args = (list(module.graph.nodes)[SIZE // 2],)
        return module

    def stock(module):
        module.graph.eliminate_dead_code()
        module.recompile()

    race(
        "passes.eliminate_dead_code",
        "eliminate_dead_code and recompile",
        on(half_dead, in_place(stock)),
        on(half_dead, in_place(passes.eliminate_dead_code)),
        targets,
    )


def test_sorting(race):
    def disordered():
        module = residual(SIZE)
        for node in list(module.graph.nodes)[8:-1:8]:
            node.prev.prepend(node)
        return module

    race(
        "passes.sort_topologically",
        "stable_topological_sort",
        on(disordered, in_place(stable_topological_sort)),
        on(disordered, in_place(passes.sort_topologically)),
        targets,
    )


def test_calling_a_module(race):
    def warmed(module):
        module(X)
        return partial(module, X)

    race(
        "fastfx.GraphModule call",
        "torch.fx.GraphModule call",
        lambda: warmed(fx.GraphModule({}, mixed(SIZE))),
        lambda: warmed(fastfx.GraphModule({}, mixed(SIZE, fastfx.Graph))),
        torch.Tensor.tolist,
    )


def test_calling_a_folded_numpy_module(race):
    """Each call of the folded module checks the matrix for writes."""

    def solver():
        graph = fastfx.Graph()
        inverse = graph.call_function(np.linalg.inv, (graph.get_attr("a"),))
        graph.output(graph.call_function(np.matmul, (inverse, graph.placeholder("b"))))
        return fastfx.GraphModule({"a": np.random.default_rng(0).random((256, 256))}, graph)

    def solve(module):
        return [module(np.ones(256)).tobytes() for _ in range(20)]

    race(
        "folded NumPy call, matrix inverse",
        "unfolded",
        on(solver, solve),
        on(lambda: fastfx.fold_constants(solver()), solve),
        list,
    )
