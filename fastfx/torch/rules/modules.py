"""Stock modules as the operators that they call, for as long as rules run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

from torch import Tensor, nn

from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.rules.operators import aten

#: The rank of the input that a module insists on, and so of its result.
RANKS: Final[dict[type, int]] = {nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}

_CONVOLUTION = ("weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_BATCH_NORM = ("weight", "bias", "running_mean", "running_var", False, 0.0, "eps", True)
_DROPOUT = ("p", False)
# The operator, and its arguments after the input. A string names an attribute of the module.
_CALLS: dict[type, tuple[Any, tuple[Any, ...]]] = {
    nn.Linear: (aten.linear, ("weight", "bias")),
    nn.Conv1d: (aten.conv1d, _CONVOLUTION),
    nn.Conv2d: (aten.conv2d, _CONVOLUTION),
    nn.Conv3d: (aten.conv3d, _CONVOLUTION),
    nn.ConvTranspose1d: (aten.conv_transpose1d, _TRANSPOSED),
    nn.ConvTranspose2d: (aten.conv_transpose2d, _TRANSPOSED),
    nn.ConvTranspose3d: (aten.conv_transpose3d, _TRANSPOSED),
    nn.BatchNorm1d: (aten.batch_norm, _BATCH_NORM),
    nn.BatchNorm2d: (aten.batch_norm, _BATCH_NORM),
    nn.BatchNorm3d: (aten.batch_norm, _BATCH_NORM),
    nn.LayerNorm: (aten.layer_norm, ("normalized_shape", "weight", "bias", "eps")),
    nn.Dropout: (aten.dropout, _DROPOUT),
    nn.Dropout1d: (aten.feature_dropout, _DROPOUT),
    nn.Dropout2d: (aten.feature_dropout, _DROPOUT),
    nn.Dropout3d: (aten.feature_dropout, _DROPOUT),
    nn.AlphaDropout: (aten.alpha_dropout, _DROPOUT),
    nn.Identity: (aten.alias, ()),
    nn.Flatten: (aten.flatten, ("start_dim", "end_dim")),
    nn.Softmax: (aten.softmax, ("dim",)),
    nn.ReLU: (aten.relu, ()),
    nn.SiLU: (aten.silu, ()),
    nn.Sigmoid: (aten.sigmoid, ()),
    nn.Tanh: (aten.tanh, ()),
    nn.GELU: (aten.gelu, ()),
}


@contextmanager
def modules_as_operators(graph: Any, dialect: TorchDialect) -> Iterator[dict[Any, nn.Module]]:
    """Turn calls of stock modules into calls of operators, and back if no rule replaces them.

    It yields the module of each such node.
    """
    modules = {
        node: module
        for node in graph.find_nodes(op="call_module")
        if type(module := dialect.attribute(node.target)) in _CALLS
        and len(node.args) == 1
        and not node.kwargs
        and _only_calls_its_operator(module, dialect.target_effect("call_module", node.target))
    }
    targets = {node: node.target for node in modules}
    weights = [read for node, module in modules.items() for read in _lower(node, module)]
    try:
        yield modules
    finally:
        for node, target in targets.items():
            if not node._erased:
                node.op, node.target, node.args, node.kwargs = (
                    "call_module",
                    target,
                    node.args[:1],
                    {},
                )
        for read in weights:
            if not read._erased and not read.users:
                graph.erase_node(read)


def _only_calls_its_operator(module: nn.Module, effect: Any) -> bool:
    if effect.unknown or effect.random or effect.writes or effect.writes_state:
        return False
    if getattr(module, "padding_mode", "zeros") != "zeros":
        return False
    return getattr(module, "running_mean", ...) is not None


def _lower(node: Any, module: nn.Module) -> list[Any]:
    """Make a node call its module's operator, and return the nodes that read the weights."""
    operator, parameters = _CALLS[type(module)]
    args, reads = [node.args[0]], []
    for parameter in parameters:
        value = getattr(module, parameter) if isinstance(parameter, str) else parameter
        if isinstance(value, Tensor):
            with node.graph.inserting_before(node):
                value = node.graph.create_node("get_attr", f"{node.target}.{parameter}")
            reads.append(value)
        args.append(value)
    node.op, node.target, node.args = "call_function", operator, tuple(args)
    if isinstance(module, nn.GELU):
        node.kwargs = {"approximate": module.approximate}
    return reads
