"""split_module builds just what PyTorch's own does, and calls its callback in the same way."""

import itertools
import sys

import pytest
import torch
from torch import fx, nn
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.passes.split_module import split_module
from torch.utils import _pytree as pytree

import fastfx
from tests.torch.dropin.passes.pass_graphs import (
    Failure,
    assert_same,
    describe,
    random_module,
    seeds,
    successes,
)


def random_options(rng):
    flags = ["keep_original_order", "keep_original_node_name", "keep_original_input_name"]
    options = {flag: rng.random() < 0.5 for flag in [*flags, "tuple_return"]}
    return options | {"qualname_map": {}, "partition_affix": rng.choice([None, None, "pp"])}


def stages(rng, module):
    """Runs of nodes, numbered upwards."""
    steps = [rng.random() < 0.25 for _ in module.graph.nodes]
    return dict(zip(module.graph.nodes, itertools.accumulate(map(int, steps)), strict=True))


def branches(rng, module):
    """Each node is in the latest partition that it depends on, or in one after that."""
    numbers = {}
    for node in module.graph.nodes:
        latest = max((numbers[source] for source in node.all_input_nodes), default=0)
        numbers[node] = latest + rng.choice([0, 0, 1, 3])
    return numbers


def anyhow(rng, module):
    return {node: rng.choice(["a", "b", -1]) for node in module.graph.nodes}


def split(module, numbers, options):
    asked = []
    result = split_module(module, module, lambda n: asked.append(n.name) or numbers[n], **options)
    return describe(result), describe(module), asked, list(options.get("qualname_map", {}).items())


def test_the_part_is_on():
    with fastfx.install():
        assert "splitter" in fastfx.status().active


@pytest.mark.parametrize("numbering", [stages, branches, anyhow])
def test_random_splits_with_every_option(numbering):
    def scenario(rng):
        module = random_module(rng, 8 if numbering is anyhow else 25)
        return split(module, numbering(rng, module), random_options(rng))

    results = assert_same(scenario, seeds(50))
    assert len(successes(results)) > len(results) // 3


def add_modes(rng, graph):
    """Scatter changes of grad mode, and autocast regions that may overlap."""
    entered = []
    for node in [node for node in graph.nodes if node.op != "placeholder"]:
        with graph.inserting_before(node):
            if rng.random() < 0.1:
                graph.call_function(torch._C._set_grad_enabled, (rng.random() < 0.5,))
            if rng.random() < 0.15:
                entered.append(graph.call_function(torch.amp._enter_autocast, ("cpu", None)))
                entered[-1].meta["kind"] = "enter"
            while entered and rng.random() < (0.95 if node.op == "output" else 0.15):
                entry = entered.pop(rng.randrange(len(entered)))
                graph.call_function(torch.amp._exit_autocast, (entry,)).meta["kind"] = "exit"


def test_grad_and_autocast_regions():
    def scenario(rng):
        module = random_module(rng, 20)
        add_modes(rng, module.graph)
        numbers = rng.choice([stages, stages, stages, branches])(rng, module)
        return split(module, numbers, random_options(rng))

    results = assert_same(scenario, seeds(80))
    assert len(results) // 4 < len(successes(results)) < len(results)


@pytest.fixture(scope="module")
def symbolic_values():
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv())
    tensor = mode.from_tensor(torch.empty(3, 5), static_shapes=False)
    rows, columns = tensor.shape
    with mode:
        return [rows, columns], [tensor, tensor[0], rows + columns, rows, torch.ones(2)]


def test_a_partition_is_given_the_symbols_of_its_inputs(symbolic_values):
    symbols, values = symbolic_values

    def scenario(rng):
        module = random_module(rng, 20)
        nodes = list(module.graph.nodes)
        for node in nodes[3:]:
            node.meta["example_value"] = rng.choice(values)
        for node, symbol in zip(rng.sample(nodes[:4], 2), symbols, strict=True):
            node.meta["example_value"] = symbol
        return split(module, stages(rng, module), random_options(rng))

    results = assert_same(scenario, seeds(40))
    assert len(successes(results)) > len(results) // 2


@pytest.mark.parametrize("modes", [False, True])
def test_a_counting_callback_is_not_asked_again_when_the_split_fails(modes):
    def scenario(rng):
        module, calls = random_module(rng, 12), itertools.count()
        if modes:
            add_modes(rng, module.graph)
        try:
            result = describe(split_module(module, None, lambda node: next(calls) % 3))
        except (RuntimeError, AssertionError, KeyError) as error:
            result = str(error)
        return result, next(calls)

    results = assert_same(scenario, seeds(20), hands_over=True)
    assert {type(result) for result, _ in results} == {str, tuple}


def test_splitting_twice_and_lazily():
    def scenario(rng):
        module = random_module(rng, 15)
        split(module, stages(rng, module), {})
        with _use_lazy_graph_module(True):
            return split(module, stages(rng, module), {})

    assert successes(assert_same(scenario, seeds(5)))


def network():
    torch.manual_seed(0)
    return fx.symbolic_trace(nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2)))


def test_a_split_module_runs_on_the_same_parameters():
    module, x = network(), torch.ones(2)
    with fastfx.install():
        result = split_module(module, module, lambda node: int(node.target == "2"))
    assert torch.equal(result(x), module(x))
    assert list(map(id, result.parameters())) == list(map(id, module.parameters()))


def test_callbacks_that_raise_or_edit_the_graph():
    def raising(rng):
        return split_module(network(), None, lambda node: 1 / 0)

    def editing(rng):
        def callback(node):
            if node.target == "1":
                with node.graph.inserting_after(node):
                    node.graph.call_function(torch.neg, (node,))
            return int(node.target == "2")

        return describe(split_module(network(), None, callback))

    assert assert_same(raising)[0][0] is ZeroDivisionError
    assert not isinstance(assert_same(editing)[0], Failure)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the option is new in torch 2.16")
@pytest.mark.parametrize("inside", [False, True])
def test_pytree_specs_read_in_the_partition(inside):
    def scenario(rng):
        graph = fx.Graph()
        graph.output(graph.call_function(repr, (graph.get_attr("spec"),)))
        module = fx.GraphModule({"spec": pytree.tree_structure([1, 2])}, graph)
        private = sys.modules[split_module.__module__]._split_module
        return private(module, None, lambda node: 0, read_pytree_specs_in_partition=inside).code

    assert ("submod_0()" in assert_same(scenario)[0]) == inside


class Modes(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            y = x.sin()
        with torch.autocast("cpu"):
            y = y @ x
        return y.float() + x


def test_export_splits_off_its_regions():
    def scenario(rng):
        program = torch.export.export(Modes(), (torch.ones(2, 2),))
        return [each.code for each in program.graph_module.modules()]

    [code] = assert_same(scenario)
    assert "wrap_with_set_grad_enabled" in code[0] and "wrap_with_autocast" in code[0]


def test_a_graph_from_dynamo_with_dynamic_shapes():
    def function(x):
        return (x.sin() @ x.T).relu().view(x.shape[0] * x.shape[0]) + 1

    def scenario(rng):
        splits = []

        def backend(module, inputs):
            numbers = {node: index // 2 for index, node in enumerate(module.graph.nodes)}
            splits.append(split_module(module, None, numbers.get, keep_original_order=True))
            return splits[0]

        torch.compiler.reset()
        result = torch.compile(function, backend=backend, dynamic=True)(torch.ones(3, 4))
        return result.tolist(), [each.code for each in splits[0].modules()]

    [(result, code)] = assert_same(scenario)
    assert result == function(torch.ones(3, 4)).tolist()
    assert "torch.SymInt" in code[-1]
