"""The advice that a report adds to a reason."""

import pytest
import torch
from torch import fx
from torch.nn import functional

import fastfx


@pytest.mark.parametrize("name", ["batch_norm", "step"])
@pytest.mark.parametrize("is_batch_norm", [False, True])
def test_eval_is_advised_for_a_batch_norm_whatever_its_name(is_batch_norm, name):
    graph = fx.Graph()
    x, mean, var = graph.placeholder("x"), graph.get_attr("mean"), graph.get_attr("var")
    if is_batch_norm:
        call = "call_function", functional.batch_norm, (x, mean, var), {"training": True}
    else:
        call = "call_method", "add_", (mean, x), {}
    graph.output(graph.call_function(torch.add, (graph.create_node(*call, name=name), x)))
    module = fx.GraphModule({"mean": torch.zeros(2), "var": torch.ones(2)}, graph)
    reason = fastfx.freeze(module).report.left["mean"]
    assert f"by '{name}'" in reason and ("eval()" in reason) is is_batch_norm
