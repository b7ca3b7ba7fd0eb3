"""The forms in which a model reaches the rules, and what is left of it afterwards."""

import copy

import torch
from torch import fx, nn
from torch.export import ExportedProgram

import fastfx
from fastfx.torch.rules.operators import name_of


def in_form(form, module, *args, **options):
    if form == "module":
        return module
    if form == "traced":
        return fx.symbolic_trace(module)
    program = torch.export.export(module, copy.deepcopy(args), **options)
    return program.run_decompositions() if form == "decomposed" else program


def runnable(result):
    return result.module() if isinstance(result, ExportedProgram) else result


def calls(result):
    """Return the operators that are left, by their ATen names, apart from assertions."""
    nodes = [node for node in result.graph.nodes if node.op.startswith("call")]
    names = [name_of(node) or getattr(node.target, "__name__", node.target) for node in nodes]
    return [name for name in names if "assert" not in name and "check" not in name]


def trained(module):
    """Give a module's batch norms statistics, and put it in eval mode."""
    for norm in module.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
    return module.eval()


@torch.no_grad()
def simplified(form, module, *args, tolerance=1e-4, **options):
    """Return the simplified model, having seen that it agrees with the model."""
    result = fastfx.simplify(in_form(form, module, *args), **options)
    actual, expected = (each(*copy.deepcopy(args)) for each in (runnable(result), module))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    if isinstance(result, ExportedProgram):
        result.validate()
    return result
