"""Running a module and its exported graph on the examples, to find what export has left out.

Export runs the Python code once, and records only the operators. It drops a counter, a tensor that
is kept for the next call, a draw from `random` and a `manual_seed`, and says nothing.
"""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fastfx.analysis.python_effects import words
from fastfx.torch.dialect import settings
from fastfx.torch.dialect.comparing import rounding_difference
from fastfx.torch.dialect.copies import exact_copies, is_plain
from fastfx.torch.dialect.dialect import name_of
from fastfx.torch.dialect.tensors import obstacle, reachable_tensors, tensors_in
from fastfx.torch.snapshot.stand_in import stand_in

_CALLS = ("first", "second")
_UNINITIALIZED = words("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
_FAILURE = (
    "this {} cannot be frozen, because torch.export leaves out something that it does, such as "
    "keeping state outside its buffers, drawing from `random` or setting a seed: use "
    "fastfx.fold_constants. In the {} call on the examples, output {}"
)


class _AsExported(TorchFunctionMode):
    """Removes two differences that are not export's doing.

    Uninitialized memory is zero. And under any mode, as under export's, stock transformer modules
    leave their fused path, which gives other values for padding and another dtype under autocast.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if is_plain(result) and name_of(func) in _UNINITIALIZED:
            result.untyped_storage().fill_(0)
        return result


def rehearse(model: nn.Module, captured: fx.GraphModule, examples: Any) -> None:
    """Raise FastfxError if two calls of a graph give other results than the model's would.

    Both run on copies of the weights, one after the other, and not at all if a call could write to
    the user's own tensors. If a call raises, no result is silently wrong.
    """
    own = set(map(id, tensors_in(model)))
    asks = captured.graph.find_nodes(op="call_function", target=torch.is_grad_enabled)
    with settings.unobserved(), torch.set_grad_enabled(bool(asks) and torch.is_grad_enabled()):
        results, written = _run_copy(captured, examples)
        expected = _run_copy(model, examples)[0] if results and written <= own else []
    for call, got, want in zip(_CALLS, results, expected, strict=False):
        for index, pair in enumerate(zip(got, want, strict=False)):
            rounding_difference(_FAILURE.format(type(model).__name__, call, index), *pair)


def _run_copy(module: nn.Module, examples: Any) -> tuple[list[list[Any]], set[int]]:
    """Return the outputs of each call, and the ids of the tensors whose copies were written."""
    weights = tensors_in(module)
    copies = exact_copies(weights)
    for tensor in weights:
        if id(tensor) not in copies:
            with suppress(Exception), torch.inference_mode(False):
                copies[id(tensor)] = copy.deepcopy(tensor)
    versions = {key: tensor._version for key, tensor in copies.items()}
    module = stand_in(module, copies)
    if not set(map(id, weights)).isdisjoint(map(id, reachable_tensors(module))):
        return [], set()  # As through a closure, or for a kind of tensor that cannot be copied.
    found: list[list[Any]] = []
    with keeping_generators((weights, examples)), _AsExported(), suppress(Exception):
        for _ in _CALLS:
            args, kwargs = _copied(examples)
            outputs = pytree.tree_leaves(_copied(module(*args, **kwargs)))
            found.append([output for output in outputs if _is_comparable(output)])
    return found, {key for key, tensor in copies.items() if tensor._version != versions[key]}


def _is_comparable(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and not obstacle(value))


def _copied(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


def keeping_generators(values: Any) -> AbstractContextManager[Any]:
    """Restore, after the block, the random generators of the CPU and of some values' devices."""
    kind = getattr(torch.accelerator.current_accelerator(), "type", None)
    indices = {tensor.device.index for tensor in tensors_in(values) if tensor.device.type == kind}
    return torch.random.fork_rng(sorted(indices), device_type=kind if indices else "cpu")
