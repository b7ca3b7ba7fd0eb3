"""A compiled graph and pass runtime for torch.fx, NumPy and ONNX graphs.

Importing fastfx changes nothing, and imports no framework: each name loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fastfx.errors import FastfxError, GraphError, VerificationError, require
from fastfx.ir import conventions

if TYPE_CHECKING:
    from fastfx import onnx as onnx
    from fastfx import passes as passes
    from fastfx import rewrite as rewrite
    from fastfx.api import fold_constants, freeze, simplify
    from fastfx.ir.graph import Graph
    from fastfx.ir.module import GraphModule
    from fastfx.ir.node import Node, map_aggregate, map_arg
    from fastfx.torch.const_fold import FoldedGraphModule as FoldedGraphModule
    from fastfx.torch.const_fold import (
        get_unique_attr_name_in_module as get_unique_attr_name_in_module,
    )
    from fastfx.torch.const_fold import split_const_subgraphs as split_const_subgraphs
    from fastfx.torch.dropin import Status, install, status, uninstall
    from fastfx.torch.fx.convert import from_fx as from_fx
    from fastfx.torch.fx.convert import to_fx as to_fx

__version__ = "0.1.0"

_EXPORTS = {
    "api": ("fold_constants", "freeze", "simplify"),
    "ir.graph": ("Graph",),
    "ir.module": ("GraphModule",),
    "ir.node": ("Node", "map_aggregate", "map_arg"),
    "torch.const_fold": (
        "FoldedGraphModule",
        "get_unique_attr_name_in_module",
        "split_const_subgraphs",
    ),
    "torch.fx.convert": ("from_fx", "to_fx"),
    "torch.fx.frozen": ("_FrozenModule",),  # Pickles of frozen modules look for it here.
    "torch.dropin": ("Status", "install", "status", "uninstall"),
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names}
_NEED_TORCH = ("torch.const_fold", "torch.fx.convert")
_SUBPACKAGES = ("onnx", "passes", "rewrite")

# Only what works without torch, so that `import *` does.
__all__ = [
    "FastfxError",
    "Graph",
    "GraphError",
    "GraphModule",
    "Node",
    "Status",
    "VerificationError",
    "fold_constants",
    "freeze",
    "install",
    "map_aggregate",
    "map_arg",
    "simplify",
    "status",
    "uninstall",
]

conventions.refine("torch", "fastfx.torch.fx.conventions:TorchConventions")


def _load(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"fastfx.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fastfx' has no attribute {name!r}")
    if _HOMES[name] in _NEED_TORCH:
        require("torch")
    value = globals()[name] = getattr(importlib.import_module(f"fastfx.{_HOMES[name]}"), name)
    return value


if not TYPE_CHECKING:
    __getattr__ = _load
