"""torch.fx with the switch on, against the same code with it off."""

import copy
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch import fx, nn  # noqa: E402

from perf.graphs import RELU, TANH, mixed  # noqa: E402
from perf.setups import on, then_called  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

PEER = "torch.fx"
SIZE = 10_000
X = torch.linspace(-1, 1, 16).reshape(4, 4)
build = partial(mixed, SIZE)


def read(graph):
    for _ in range(10):
        for n in graph.nodes:
            seen = n.op, n.target, n.name, n.meta, n.args, n.kwargs, n.users
    return graph, len(seen)


def write(graph):
    for n in graph.nodes:
        n.target, n.meta, n.args = n.target, {}, n.args
    return graph


def rewrite(graph):
    for n in graph.find_nodes(op="call_function", target=TANH):
        with graph.inserting_after(n):
            n.replace_all_uses_with(graph.call_function(RELU, n.args))
        graph.erase_node(n)
    return graph


def half_dead():
    graph = build()
    graph.output_node().args = (list(graph.nodes)[SIZE // 2],)
    return graph


def long_function(x):
    for _ in range(SIZE // 2):
        x = torch.relu(x + 1)
    return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.act = nn.LayerNorm(4), nn.Linear(4, 4), nn.ReLU()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + self.act(self.linear(self.norm(x))) * self.gain


def blocks():
    return nn.Sequential(*(Block() for _ in range(500)))


def blocks_as_graph_module():
    root = blocks()
    return partial(then_called(fx.GraphModule, X), root, fx.Tracer().trace(root))


def module(graph):
    return fx.GraphModule(nn.Module(), graph)


OPERATIONS = {
    "build a graph": lambda: build,
    "read fields": on(lambda: read(build())[0], lambda graph: read(graph)[0]),
    "write fields": on(build, write),
    "rewrite nodes": on(build, rewrite),
    "lint": on(build, lambda graph: graph.lint()),
    "eliminate_dead_code": on(half_dead, lambda graph: graph.eliminate_dead_code() and graph),
    "deepcopy": on(build, copy.deepcopy),
    "python_code": on(build, lambda graph: graph.python_code("self").src),
    "GraphModule": on(build, then_called(module, X)),
    "GraphModule of 2,000 modules": blocks_as_graph_module,
    "symbolic_trace of 2,000 modules": on(blocks, then_called(fx.symbolic_trace, X)),
    "symbolic_trace": lambda: partial(then_called(fx.symbolic_trace, X), long_function),
    "Interpreter.run": on(lambda: module(build()), lambda gm: fx.Interpreter(gm).run(X).tolist()),
}


@pytest.mark.parametrize("label", OPERATIONS)
def test_operation(race, label):
    race(label, PEER, OPERATIONS[label])
