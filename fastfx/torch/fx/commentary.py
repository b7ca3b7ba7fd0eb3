"""What `python_code(verbose=True)` adds: the values' types and shapes, and where nodes came from.

Compilation asks for this form of every graph, for its logs and caches.
"""

import os
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.passes.shape_prop import TensorMetadata
from torch.types import py_sym_types
from torch.utils._dtype_abbrs import dtype_abbrs

from fastfx.ir.layout import Unusual


def _bracket(sizes: Any) -> str:
    return f"[{', '.join(map(str, sizes))}]"


class Commentary:
    """Serves one graph, in order. Raises Unusual for what only PyTorch should describe."""

    def __init__(self, include_stride: bool, include_device: bool, expanded_def: bool) -> None:
        self.expanded_def = expanded_def
        self._strides = include_stride or os.environ.get("FX_GRAPH_SHOW_STRIDE") == "1"
        self._devices = include_device or os.environ.get("FX_GRAPH_SHOW_DEVICE") == "1"
        # Both this function and the mark on backward nodes came with torch 2.14.
        self._device_text = getattr(fx.graph, "_device_annotation", str)
        self._marks_backward = self._device_text is not str
        self._origins: dict[str, str | None] = {}
        self._last_comment = ""

    def description(self, node: fx.Node) -> Any:
        return node.meta.get("desc") if self.expanded_def else None

    def annotation(self, node: fx.Node) -> str | None:
        meta = node.meta
        value = meta["val"] if "val" in meta else meta.get("tensor_meta", meta.get("example_value"))
        if isinstance(value, torch.Tensor):
            return f': "{self._tensor(value)}"'
        if isinstance(value, py_sym_types):
            return f': "Sym({fx.graph.CodeGen._sym_repr(value)})"'
        if isinstance(value, TensorMetadata):
            return f': "{dtype_abbrs[value.dtype]}{_bracket(value.shape)}"'
        return None

    def _tensor(self, tensor: torch.Tensor) -> str:
        if tensor.layout is not torch.strided or type(tensor).__name__ == "DTensor":
            raise Unusual
        text = dtype_abbrs[tensor.dtype] + _bracket(tensor.shape)
        if self._strides:
            text += _bracket(tensor.stride())
        if self._devices:
            text += self._device_text(tensor.device)
        if type(tensor) is torch.Tensor or isinstance(tensor, FakeTensor):
            return text
        return f"{tensor.__class__.__name__}({text})"

    def comment(self, node: fx.Node) -> str | None:
        """The line to put above a node, unless the last one says the same."""
        meta = node.meta
        if meta.get("custom"):
            raise Unusual
        comment = f"#{self._checkpointing(meta)} {self._origin(meta)}"
        if comment == self._last_comment:
            return None
        if "\n" in comment or "# COUNTER: " in comment:
            raise Unusual
        self._last_comment = comment
        return comment

    def _checkpointing(self, meta: dict[str, Any]) -> str:
        policy, region = meta.get("recompute"), meta.get("ac_graph_id")
        if region is None:
            return "" if policy is None else f" recompute: {policy.name}"
        return f" ac_graph_id: {region}" + ("" if policy is None else f" - {policy.name}")

    def _origin(self, meta: dict[str, Any]) -> str:
        trace = meta.get("stack_trace") or ""
        if trace not in self._origins:
            frame = fx.graph._parse_stack_trace(trace)
            self._origins[trace] = frame.get_summary_str() if frame else None
        origin = self._origins[trace]
        if origin is None:
            return "No stacktrace found for following nodes"
        if self._marks_backward and meta.get("autograd_backward"):
            return f"Backward of forward node: {origin}"
        return origin
