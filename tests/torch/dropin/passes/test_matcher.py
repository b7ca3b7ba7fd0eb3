"""SubgraphMatcher finds just what PyTorch's own does, and replace_pattern leaves the same graph."""

import operator

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher
from torch.fx.passes.utils.matcher_with_name_node_map_utils import SubgraphMatcherWithNameNodeMap
from torch.fx.subgraph_rewriter import replace_pattern_with_filters

import fastfx
from tests.torch.dropin.passes.pass_graphs import assert_same, describe, seeds, shuffle, successes

aten = torch.ops.aten


def repetitive_module(rng, size, outputs):
    """Few kinds of node, so that a small one of these often occurs in a large one."""
    root = nn.Module()
    root.register_buffer("scale", torch.ones(1))
    root.weight = nn.Parameter(torch.ones(1))
    graph = fx.Graph()
    nodes = [graph.placeholder(name) for name in "ab"]

    def pick():
        return rng.choice(nodes[-3:])

    def value():
        return rng.choice([pick(), pick(), pick(), 1, 1.0, [pick(), 1]])

    spellings = [{}, {}, {"alpha": 1}, {"alpha": 2}]
    makers = [
        *[lambda: graph.call_function(operator.neg, (pick(),))] * 5,
        *[lambda: graph.call_function(aten.add.Tensor, (pick(), value()), rng.choice(spellings))]
        * 4,
        lambda: graph.call_method("mul", (pick(),), {"other": value()}),
        lambda: graph.get_attr(rng.choice(["scale", "weight"])),
    ]
    for _ in range(size):
        nodes.append(rng.choice(makers)())
    graph.output(tuple(rng.sample(nodes[-3:], outputs - 1) + nodes[-1:]))
    return fx.GraphModule(root, graph)


def random_pattern(rng):
    pattern = repetitive_module(rng, rng.randint(1, 4), rng.choice([1, 1, 2, 3]))
    for node in reversed(pattern.graph.nodes):
        if (
            node.op != "output"
            and not node.users
            and (node.op != "placeholder" or rng.random() < 0.95)
        ):
            pattern.graph.erase_node(node)
    return pattern


def test_the_part_is_on():
    with fastfx.install():
        assert "matcher" in fastfx.status().active


def test_random_patterns_with_every_option():
    def scenario(rng):
        module, found = repetitive_module(rng, 40, 2), []
        shuffle(rng, module.graph, rng.choice([0, 0, 5]))
        for _ in range(4):
            pattern = random_pattern(rng)
            matcher = SubgraphMatcher(
                pattern.graph,
                match_output=rng.random() < 0.1,
                match_placeholder=rng.random() < 0.1,
                remove_overlapping_matches=rng.random() < 0.7,
                ignore_literals=rng.random() < 0.2,
            )
            matches = matcher.match(module.graph, rng.choice(["", "", "", "mul"]))
            assert all(match.anchors is matcher.pattern_anchors for match in matches)
            found += [(len(match.anchors), repr(match)) for match in matches]
        return found

    results = successes(assert_same(scenario, seeds(100)))
    assert {anchors for found in results for anchors, _ in found} >= {1, 2}


def test_random_replacements():
    def scenario(rng):
        module, pattern = repetitive_module(rng, 30, 2), random_pattern(rng)
        graph = fx.Graph()
        inputs = [graph.placeholder(n.name) for n in pattern.graph.find_nodes(op="placeholder")]
        results = pattern.graph.output_node().all_input_nodes
        graph.output([graph.call_function(torch.stack, (inputs,)) for _ in results])
        replaced = replace_pattern_with_filters(
            module,
            pattern,
            rng.choice([graph, fx.GraphModule({}, graph)]),
            match_filters=[lambda *_: rng.random() < 0.9],
            ignore_literals=rng.random() < 0.2,
        )
        return describe(module), [repr(each) for each in replaced]

    results = successes(assert_same(scenario, seeds(100)))
    assert sum(len(replaced) > 1 for _, replaced in results) > 10


def model(x):
    return torch.sin(torch.relu(x * 2)) + torch.relu(x * 3)


def test_a_rewritten_module_runs():
    module, x = fx.symbolic_trace(model), torch.linspace(-1, 1, 5)
    with fastfx.install():
        matches = fx.replace_pattern(module, lambda a, b: torch.relu(a * b), lambda a, b: a + b)
    assert len(matches) == 2
    assert torch.equal(module(x), torch.sin(x + 2) + (x + 3))


def test_a_match_that_would_make_a_cycle_is_dropped():
    def scenario(rng):
        def pattern(a, b):
            return (first := torch.relu(a)), first + b

        def looped(x):
            return (first := torch.relu(x)) + torch.sin(first)

        matcher = SubgraphMatcher(fx.symbolic_trace(pattern).graph)
        graphs = [fx.symbolic_trace(function).graph for function in (pattern, looped)]
        return [len(matcher.match(graph)) for graph in graphs]

    assert assert_same(scenario) == [[1, 0]]


@pytest.mark.parametrize("method", ["_nodes_are_equal", "_match_literals", "_is_contained"])
def test_overrides_are_obeyed(method):
    def scenario(rng):
        cls = type("Custom", (SubgraphMatcher,), {method: lambda *_: method == "_match_literals"})
        pattern = fx.symbolic_trace(lambda a: torch.relu(a * 2))
        return len(cls(pattern.graph).match(fx.symbolic_trace(model).graph))

    assert assert_same(scenario, hands_over=True) == [2 if method == "_match_literals" else 0]


def test_the_matcher_with_named_nodes():
    def scenario(rng):
        def pattern(a):
            return torch.relu(product := a[0] * 3), {"product": product}

        traced = fx.symbolic_trace(pattern, concrete_args={"a": [fx.PH]})
        matcher = SubgraphMatcherWithNameNodeMap(traced)
        return [
            repr(match.name_node_map) for match in matcher.match(fx.symbolic_trace(model).graph)
        ]

    assert assert_same(scenario) == [["{'product': mul_1}"]]


def test_attributes_that_cannot_be_compared_are_pytorchs_error():
    def scenario(rng):
        graph = fx.Graph()
        graph.output(graph.call_function(operator.neg, (graph.get_attr("number"),)))
        module = fx.GraphModule({"number": 3}, graph)
        SubgraphMatcher(module.graph).match(module.graph)

    assert assert_same(scenario)[0][0] is RuntimeError


def test_a_very_deep_pattern_does_not_recurse():
    with fastfx.install():
        graph = fx.Graph()
        node = graph.placeholder("x")
        for _ in range(20_000):
            node = graph.call_function(operator.neg, (node,))
        graph.output(graph.call_function(torch.relu, (node,)))
        [match] = SubgraphMatcher(graph).match(graph)
    assert len(match.nodes_map) == 20_002


def test_the_first_match_of_a_program_is_accelerated(python):
    script = """if True:
        import fastfx, torch
        fastfx.install()
        from torch.fx.passes.utils.matcher_utils import SubgraphMatcher
        print("matcher" in fastfx.status().active)
    """
    assert python("-W", "error::RuntimeWarning", "-c", script).stdout == "True\n"
