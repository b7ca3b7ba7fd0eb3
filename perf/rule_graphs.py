"""Twenty rules, and a typed torch.fx graph of any size in which they all match."""

import random

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

aten = torch.ops.aten
SHAPE = (4, 8)

# Each is a pattern and its replacement. `op` is fastfx's, or `torch.ops.aten` for Inductor.
IDENTITIES = [
    (lambda op, a, b: op.add(a, op.neg(b)), lambda op, a, b: op.sub(a, b)),
    (lambda op, a, b: op.sub(a, op.neg(b)), lambda op, a, b: op.add(a, b)),
    (lambda op, a, b: op.mul(a, op.reciprocal(b)), lambda op, a, b: op.div(a, b)),
    (lambda op, a, b: op.div(a, op.reciprocal(b)), lambda op, a, b: op.mul(a, b)),
    (lambda op, a, b: op.mul(op.neg(a), op.neg(b)), lambda op, a, b: op.mul(a, b)),
    (lambda op, a, b: op.mul(op.exp(a), op.exp(b)), lambda op, a, b: op.exp(op.add(a, b))),
    (lambda op, a, b: op.div(op.exp(a), op.exp(b)), lambda op, a, b: op.exp(op.sub(a, b))),
    (lambda op, a, b: op.div(a, op.sqrt(b)), lambda op, a, b: op.mul(a, op.rsqrt(b))),
    (lambda op, a, b: op.neg(op.maximum(op.neg(a), op.neg(b))), lambda op, a, b: op.minimum(a, b)),
    (lambda op, a, b: op.sub(op.log(a), op.log(b)), lambda op, a, b: op.log(op.div(a, b))),
    (lambda op, a: op.reciprocal(op.sqrt(a)), lambda op, a: op.rsqrt(a)),
    (lambda op, a: op.mul(a, op.sign(a)), lambda op, a: op.abs(a)),
    (lambda op, a: op.div(op.sin(a), op.cos(a)), lambda op, a: op.tan(a)),
    (lambda op, a: op.div(op.sinh(a), op.cosh(a)), lambda op, a: op.tanh(a)),
    (lambda op, a: op.relu(op.relu(a)), lambda op, a: op.relu(a)),
    (lambda op, a: op.abs(op.neg(a)), lambda op, a: op.abs(a)),
    (lambda op, a: op.cos(op.neg(a)), lambda op, a: op.cos(a)),
    (lambda op, a: op.cosh(op.abs(a)), lambda op, a: op.cosh(a)),
    (lambda op, a: op.floor(op.ceil(a)), lambda op, a: op.ceil(a)),
    (lambda op, a: op.neg(op.floor(op.neg(a))), lambda op, a: op.ceil(a)),
]
# Most of these are at the top of some pattern, so a matcher has to look at them.
_OTHERS = ["add", "mul", "sub", "div", "relu", "log", "cos", "erf"]


class Calling:
    """An `op` that hands each overload and its arguments to a function."""

    def __init__(self, function):
        self._function = function

    def __getattr__(self, name):
        packet = getattr(aten, name)
        target = packet.Tensor if name in ("add", "sub", "mul", "div") else packet.default
        vars(self)[name] = lambda *args: self._function(target, *args)
        return vars(self)[name]


def tempting_graph(size):
    """Return a graph of about `size` nodes, of which one in ten is the top of a match."""
    graph, chance = fx.Graph(), random.Random(0)
    op = Calling(lambda target, *args: graph.call_function(target, args))
    x, y = graph.placeholder("x"), graph.placeholder("y")
    while len(graph.nodes) < size:
        pattern, _ = chance.choice(IDENTITIES)
        x = y = op.erf(pattern(op, *[x, y][: pattern.__code__.co_argcount - 1]))
        for name in chance.sample(_OTHERS, 6):
            x = getattr(op, name)(*[x, y][: 2 if name in _OTHERS[:4] else 1])
        x = op.erf(x)
    with FakeTensorMode():
        example = torch.empty(SHAPE)
    for node in graph.nodes:
        node.meta["val"] = example
    graph.output((x,))
    return graph
