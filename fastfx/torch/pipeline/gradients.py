"""Frozen constants that choose the original's kernels with gradients on, as well as off.

A value that is computed from a trainable weight requires gradients only while they are on. PyTorch
chooses kernels by that, for the value and for all that is computed from it. So such a constant is
stored as trainable, and a call that would see this under `no_grad` gets an alias that is no view.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fastfx.analysis.python_effects import words
from fastfx.ir.code.executor import Executor
from fastfx.torch.dialect.comparing import have_same_bits
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.dialect.settings import computing_constants
from fastfx.torch.dialect.tensors import tensors_in
from fastfx.torch.pipeline.steps import FoldResult
from fastfx.torch.rules.layouts import merges_rows, nodes_with_certain_strides
from fastfx.torch.rules.operators import aten, name_of, packet_of

# Under `no_grad` these and the pointwise operators run alike, whatever requires gradients.
_INDIFFERENT = words("""addmm baddbmm batch_norm bmm cat conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d convolution einsum embedding group_norm index index_select
    layer_norm mm native_group_norm native_layer_norm rms_norm stack""")
_VIEWS = words("expand permute reshape select slice squeeze t transpose unsqueeze view")


class GradientTrial:
    """Computes a fold's constants once more with gradients on, if any source requires them.

    Attributes:
        trainable: The names of the stored nodes whose values require gradients only then.
        different: The names of those whose values have other bits then.
    """

    def __init__(self, result: FoldResult) -> None:
        self.trainable: set[str] = set()
        self.different: set[str] = set()
        self._unfinished: list[tuple[str, Any, Any]] = []
        dialect = result.work.dialect
        sources = tensors_in([dialect.source(node) for node in result.plan.sources()])
        if not any(tensor.requires_grad for tensor in sources):
            return
        executor = Executor(self._trial_graph(result), function=TorchDialect(dialect.root).function)
        inputs = [dialect.source(node) for node in dialect.constant_inputs()]
        keep_nothing = saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        try:
            with computing_constants(keep_autocast=True), torch.enable_grad(), keep_nothing:
                executor.run_flat(dialect.root, inputs)
        except RuntimeError:  # The original too runs only with gradients off, as with `out=`.
            self.trainable, self.different, self._unfinished = set(), set(), []
        for each in self._unfinished:
            self._compare(*each)

    def _trial_graph(self, result: FoldResult) -> Any:
        """Return the constants' graph, which hands each on at once, so as not to hold them all."""
        graph = result.plan.constant_graph()
        stored = dict(zip(result.report.stored, result.plan.values, strict=True))
        for node in list(graph.nodes):
            with graph.inserting_before(node.next):
                if result.calls.is_without_grad(node):
                    node.prepend(graph.call_function(torch._C._set_grad_enabled, (False,)))
                    graph.call_function(torch._C._set_grad_enabled, (True,))
                if node.name in stored:
                    graph.call_function(partial(self._see, node.name, stored[node.name]), (node,))
        graph.output_node().args = (None,)
        return graph

    def _see(self, name: str, stored: Any, value: Any) -> None:
        """Compare a value with the stored one, or wait if that has since been written to."""
        is_counted = isinstance(value, Tensor) and not value.is_inference()
        if is_counted and value._version != stored._version:
            self._unfinished.append((name, stored, value))
        else:
            self._compare(name, stored, value)

    def _compare(self, name: str, stored: Any, value: Any) -> None:
        if not have_same_bits(stored, value):
            self.different.add(name)
        elif isinstance(value, Tensor) and value.requires_grad and not stored.requires_grad:
            self.trainable.add(name)


def follow_grad_mode(result: FoldResult, trainable: Collection[str]) -> dict[str, Any]:
    """Return a fold's constants with some made trainable, and add the aliases to its graph."""
    graph, constants = result.graph, dict(result.constants)
    reads = [node for node in graph.find_nodes(op="get_attr") if node.name in trainable]
    if not reads:
        return constants
    weights = {node.name for node in result.work.dialect.lifted or ()}
    certain = nodes_with_certain_strides(graph, lambda node: node.name in weights)
    for read in reads:
        constants[read.target] = value = constants[read.target].detach().requires_grad_()
        if _is_noticed(read, certain):
            _insert_alias(read, value)
    return constants


def _is_noticed(node: Any, certain: Collection[Any]) -> bool:
    """Tell whether, under `no_grad`, a call may depend on whether a node requires gradients."""
    for user in node.users:
        name = name_of(user)
        if name in _VIEWS:
            is_safe = not _is_noticed(user, certain)
        elif name in ("linear", "matmul"):
            is_safe = _is_one_product(user, certain)
        else:
            is_safe = name in _INDIFFERENT or bool(name and _is_pointwise(packet_of(user.target)))
        if not is_safe:
            return True
    return False


def _is_one_product(node: Any, certain: Collection[Any]) -> bool:
    """Tell whether a `matmul` is one `mm` in any case. Otherwise it may choose a `bmm`."""
    examples: list[Any] = [getattr(operand, "meta", {}).get("val") for operand in node.args[:2]]
    if len(examples) < 2 or not all(isinstance(example, Tensor) for example in examples):
        return False
    left, right = examples
    return right.dim() <= 2 and (left.dim() <= 2 or (node.args[0] in certain and merges_rows(left)))


def _is_pointwise(packet: Any) -> bool:
    return any(torch.Tag.pointwise in getattr(packet, name).tags for name in packet.overloads())


def _insert_alias(read: Any, value: Tensor) -> None:
    """Make a constant's users read it through `_unsafe_view`, which autograd takes for a copy."""
    graph, users, shape = read.graph, list(read.users), list(value.shape)
    with graph.inserting_before(read.next):
        nodes = [graph.call_function(aten._unsafe_view.default, (read, shape))]
        if aten._unsafe_view(value, shape).stride() != value.stride():  # Those of sizes of 1.
            layout = shape, list(value.stride())
            nodes.append(graph.call_function(aten.as_strided.default, (nodes[0], *layout)))
    for node in nodes:
        node.meta = dict(read.meta)
    for user in users:
        user.replace_input_with(read, nodes[-1])
