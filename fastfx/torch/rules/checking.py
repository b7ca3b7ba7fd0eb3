"""Running a PyTorch model with and without a rule, for `check_rule`."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from fastfx.passes import rewrite
from fastfx.rewrite import RewriteReport, Rule
from fastfx.torch.dialect.dialect import GRAPH_MODULES


class _Calling(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def run_both(rule: Rule, model: Any, inputs: Any) -> tuple[RewriteReport, list[Any], list[Any]]:
    """Return the report of a rule on a copy of a model, and the outputs before and after."""
    args, kwargs = (inputs,) if isinstance(inputs, Tensor) else inputs, {}
    if inputs is None:
        if getattr(model, "example_inputs", None) is None:
            raise TypeError("check_rule needs inputs for this model, as a tuple")
        args, kwargs = model.example_inputs
    if not isinstance(model, (ExportedProgram, *GRAPH_MODULES)):
        module = model if isinstance(model, nn.Module) else _Calling(model)
        model = torch.export.export(module, tuple(args))
    if isinstance(model, ExportedProgram):
        model = model.module()
    original, rewritten = copy.deepcopy(model), copy.deepcopy(model)
    for weight in rewritten.parameters() if isinstance(rewritten, nn.Module) else ():
        weight.requires_grad_(False)  # so that it counts as constant, as it does in `simplify`
    report = rewrite(rewritten, rule)
    return report, _outputs(original, args, kwargs), _outputs(rewritten, args, kwargs)


def _outputs(module: Any, args: Any, kwargs: Any) -> list[Any]:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        results = tree_leaves(module(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
    return [_as_array(each) if isinstance(each, Tensor) else each for each in results]


def _as_array(tensor: Tensor) -> Any:
    """NumPy has no bfloat16 or float8, all of whose values float32 holds."""
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if is_narrow else tensor).numpy(force=True)
