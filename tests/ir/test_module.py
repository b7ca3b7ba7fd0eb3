"""fastfx.GraphModule."""

import copy
import operator
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import fastfx
from tests.passes.building import calls, graph_of


def layered():
    graph = fastfx.Graph()
    product = graph.call_function(np.multiply, (graph.placeholder("x"), graph.get_attr("layer.w")))
    graph.output(graph.call_module("act", (product,)))
    return graph


ROOTS = [
    lambda w: {"layer.w": w, "act": np.negative, "unused": 1},
    lambda w: {"layer": {"w": w}, "act": np.negative},
    lambda w: {"layer": SimpleNamespace(w=w), "act": np.negative},
    lambda w: SimpleNamespace(layer=SimpleNamespace(w=w), act=np.negative, unused=1),
]


@pytest.mark.parametrize("root", ROOTS)
def test_it_takes_the_attributes_that_the_graph_names(root):
    w = np.array([1, 2])
    module = fastfx.GraphModule(root(w), layered())
    assert module.layer.w is w and not hasattr(module, "unused")
    assert module(3).tolist() == module.forward(x=3).tolist() == [-3, -6]
    module.layer.w = 5
    assert module(3) == -15


def test_edits_take_effect_at_recompile():
    module = fastfx.GraphModule({}, graph_of(lambda b, x: b(operator.add, x, 2)))
    module.graph.output_node().args[0].target = operator.mul
    assert module(5) == 7 and "x + 2" in module.code
    module.recompile()
    assert module(5) == 10 and "x * 2" in str(module)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_copies_are_independent(clone):
    module = fastfx.GraphModule(ROOTS[0](np.array([1, 2])), layered())
    other = clone(module)
    assert other(3).tolist() == [-3, -6] and other.graph.owning_module is other
    assert (other.layer.w is module.layer.w) == (clone is copy.copy)
    other.layer.w = 0
    other.graph.output_node().args[0].args[0].target = np.add
    assert module(3).tolist() == [-3, -6] and calls(module) == ["multiply", "act"]


def test_the_graph_of_a_module_pickles_alone_or_before_it():
    module = fastfx.GraphModule(ROOTS[0](2), layered())
    graph, other = pickle.loads(pickle.dumps((module.graph, module)))
    assert other.graph is graph and other(3) == -6


def test_a_newer_pickle_is_refused():
    module = fastfx.GraphModule({}, fastfx.Graph())
    with pytest.raises(fastfx.FastfxError, match="format 2"):
        module.__setstate__((2, None, {}))


def test_bad_arguments():
    with pytest.raises(AttributeError, match=r"reads 'layer\.w'"):
        fastfx.GraphModule({"act": abs, "layer": {}}, layered())
    with pytest.raises(TypeError, match=r"fastfx\.Graph"):
        fastfx.GraphModule({}, None)
    with pytest.raises(ValueError, match="uses 'graph' itself"):
        fastfx.GraphModule({"graph": 1}, graph_of(lambda b: b.graph))
