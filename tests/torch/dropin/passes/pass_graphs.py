"""Random modules for torch.fx's passes to work on, and a full description of what comes out."""

import operator
import os
import random
import warnings

import torch
from torch import fx, nn

import fastfx

aten = torch.ops.aten
UNARY = (torch.relu, operator.neg, aten.sin.default, aten.view)
BINARY = (operator.add, operator.mul, aten.sub.Tensor)


def seeds(count):
    """FASTFX_TEST_SCALE=100 makes a run a hundred times as long."""
    return range(count * int(os.environ.get("FASTFX_TEST_SCALE", "1")))


def random_module(rng, size=40, items=0.15, late_inputs=True):
    """Every op, nested arguments, dead code, shuffled users and late placeholders. Not runnable."""
    root = nn.Module()
    root.block = nn.Sequential(nn.ReLU(), nn.Linear(1, 1, device="meta"))
    root.act = nn.Tanh()
    root.register_buffer("scale", torch.ones(1))
    graph = fx.Graph()
    nodes = [graph.placeholder(f"x{i}") for i in range(rng.randint(1, 4))]
    reach = rng.choice([2, 4, 10, 1000])

    def pick():
        return rng.choice(nodes[-reach:])

    makers = [
        *[lambda: graph.call_function(rng.choice(UNARY), (pick(),))] * 5,
        *[lambda: graph.call_function(rng.choice(BINARY), (pick(), pick()))] * 6,
        lambda: graph.call_function(torch.cat, ([pick(), pick(), pick()],), {"dim": pick()}),
        lambda: graph.call_function(torch.where, (slice(pick(), 2), {"key": (pick(), 1.5)})),
        lambda: graph.call_function(torch.ones, (3,), name="given_7", type_expr=torch.Tensor),
        lambda: graph.call_method("add", (pick(), 1)),
        lambda: graph.call_module(rng.choice(["act", "block.0", "block.1"]), (pick(),)),
        lambda: graph.get_attr(rng.choice(["scale", "block.1.weight", "block.0", "act"])),
    ]
    for _ in range(rng.randint(0, size)):
        if rng.random() < items:
            nodes.append(graph.call_function(operator.getitem, (pick(), rng.randrange(3))))
        elif late_inputs and rng.random() < 0.02:
            nodes.append(graph.placeholder(f"late{len(nodes)}", int, default_value=3))
        else:
            nodes.append(rng.choice(makers)())
    graph.output(rng.choice([nodes[-1], (pick(), rng.choice(nodes)), {"out": [nodes[-1], 2]}]))
    for number, node in enumerate(graph.nodes):
        if rng.random() < 0.5:
            node.meta["val"] = number
    for node in rng.sample(nodes, len(nodes) // 2):
        node.args = node.args  # Makes it the last user of each input.
    return fx.GraphModule(root, graph)


def shuffle(rng, graph, moves):
    """Move some nodes to random places, which may be above their inputs."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    for _ in range(moves if len(nodes) > 1 else 0):
        place, node = rng.sample(nodes, 2)
        place.prepend(node)


def describe(module):
    """All that can be seen of a module and its submodules, as plain data."""
    children = [(name, describe(child)) for name, child in module.named_children()]
    if not isinstance(module, fx.GraphModule):
        return type(module).__name__, list(module.state_dict()), children
    nodes = [
        (
            node.format_node(),
            node.name,
            [user.name for user in node.users],
            [source.name for source in node.all_input_nodes],
            repr(node.meta),
            vars(node),
        )
        for node in module.graph.nodes
    ]
    fields = list(vars(module)), module.meta, list(module.state_dict())
    return type(module).__name__, module.code, nodes, fields, children


def outcome(work, *args):
    """What `work` returns or raises, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = work(*args)
        except Exception as error:
            result = Failure((type(error), str(error)))
    return result, [(each.category, str(each.message)) for each in caught]


class Failure(tuple):
    """An exception, as its type and message."""


def handovers():
    """How many calls the passes have left to PyTorch so far."""
    counts = fastfx.status().handovers
    passes = (name for name in counts if name.startswith("torch.fx.passes"))
    return sum(counts[name] for name in passes if "shape_prop" not in name)


def assert_same(scenario, seeds=(0,), hands_over=False):
    """Run `scenario(rng)` off and on. Only a failure may come from PyTorch's code, unless allowed.

    Returns the results.
    """
    with fastfx.uninstall():
        expected = [outcome(scenario, random.Random(seed)) for seed in seeds]
    with fastfx.install():
        for seed, wanted in zip(seeds, expected, strict=True):
            before = handovers()
            assert outcome(scenario, random.Random(seed)) == wanted, f"seed {seed}"
            if not (hands_over or isinstance(wanted[0], Failure)):
                assert handovers() == before, f"seed {seed} was handed over"
    return [result for result, _ in expected]


def successes(results):
    return [result for result in results if not isinstance(result, Failure)]
