"""When strides are certain, and when they matter.

An example's strides are only those that the example inputs led to. A program takes others too.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fastfx.analysis.python_effects import words
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.dialect.effects.functions import end_of_scope
from fastfx.torch.rules.operators import name_of
from fastfx.torch.rules.sizes import always_holds

# How many nodes are looked at before the answer is the safe one, which keeps rules linear.
_HORIZON = 256
_READS_STRIDES = words("""view _unsafe_view view_as view_as_complex as_strided as_strided_
    as_strided_scatter stride sym_stride is_contiguous storage_offset sym_storage_offset
    dropout native_dropout rand_like randn_like""")
_GIVES_CONTIGUOUS = words("addmm bmm embedding layer_norm linear mm")
_REARRANGES = words("""_unsafe_view alias flatten permute reshape squeeze t transpose unflatten
    unsqueeze view""")
_PASSING = (operator.getitem, getattr, end_of_scope)

_bodies: set[Any] = set()


def have_same_strides(first: Tensor, second: Tensor) -> bool:
    """Compare the strides of two examples of one shape. That of a size of 1 means nothing."""
    if first.layout is not torch.strided or second.layout is not torch.strided:
        return first.layout is second.layout
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(
        always_holds(one == other) or always_holds(size <= 1) for size, one, other in strides
    )


def is_contiguous(example: Tensor) -> bool:
    """Tell whether an example is proved to be contiguous."""
    step = 1
    for size, stride in zip(reversed(example.shape), reversed(example.stride()), strict=True):
        if not (always_holds(stride == step) or always_holds(size <= 1)):
            return False
        step *= size
    return True


def _origin(node: Any) -> Any:
    """Return the node whose elements, each once, a chain of views shows."""
    for _ in range(_HORIZON):
        if name_of(node) not in _REARRANGES or not node.args:
            break
        node = node.args[0]
    return node


def _gives_contiguous(node: Any) -> bool:
    name, wanted = name_of(node), node.kwargs.get("memory_format")
    if name == "contiguous":
        return wanted in (None, torch.contiguous_format)
    return name in _GIVES_CONTIGUOUS or (name == "clone" and wanted is torch.contiguous_format)


def has_certain_strides(node: Any) -> bool:
    """Tell whether a node has its example's strides, whatever those of the graph's inputs are."""
    return _gives_contiguous(_origin(node))


def nodes_with_certain_strides(graph: Any, is_weight: Callable[[Any], bool]) -> set[Any]:
    """Return all such nodes of a graph: a call has certain strides too if its inputs have.

    Attention has not, as its kernels lay out their results differently.
    """
    certain: set[Any] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_certain = is_weight(node)
        else:
            is_certain = _gives_contiguous(node) or certain.issuperset(node.all_input_nodes)
        if is_certain and "attention" not in name_of(node):
            certain.add(node)
    return certain


def merges_rows(example: Tensor) -> bool:
    """Tell whether an example's strides, also those of sizes of 1, make one axis of all but one."""
    shape, strides = example.shape, example.stride()
    axes = range(example.dim() - 2)
    return all(always_holds(strides[i] == strides[i + 1] * shape[i + 1]) for i in axes)


def is_dense(node: Any, dialect: TorchDialect) -> bool:
    """Tell whether a node shows all of a new tensor, so that a copy has the same strides."""
    origin = _origin(node)
    if origin.target is operator.getitem and hasattr(origin.args[0], "op"):
        origin = origin.args[0]
    return bool(name_of(origin)) and (_gives_contiguous(origin) or _is_new(origin, dialect))


def strides_matter(node: Any) -> bool:
    """Tell whether a later call could fail, or give other values, if a node had other strides."""
    pending = [node]
    seen: set[Any] = set()
    while pending:
        for user in pending.pop().users:
            if _reads_strides(user) or len(seen) > _HORIZON:
                return True
            if user not in seen and not _gives_contiguous(user):
                seen.add(user)
                pending.append(user)
    return False


def _reads_strides(node: Any) -> bool:
    """Tell whether a node may depend on strides, as any nested graph or custom operator may."""
    if node.op == "output":
        return node.graph in _bodies
    name = name_of(node)
    return name in _READS_STRIDES or "::" in name or not (name or node.target in _PASSING)


@contextmanager
def results_keep_strides(body: Any) -> Iterator[None]:
    """Have the strides of a graph's results matter, as another graph goes on with them."""
    _bodies.add(body)
    try:
        yield
    finally:
        _bodies.discard(body)


def is_returned(node: Any, dialect: TorchDialect) -> bool:
    """Tell whether the caller may get a node's memory."""
    views = [node]
    for view in views:
        if len(views) > _HORIZON or any(user.op == "output" for user in view.users):
            return True
        views += [user for user in view.users if not _is_new(user, dialect)]
    return False


def _is_new(call: Any, dialect: TorchDialect) -> bool:
    effect = dialect.target_effect(call.op, call.target) or dialect.node_effect(call)
    return not effect.unknown and (effect.joins or set(effect.aliases) <= {"out"})
