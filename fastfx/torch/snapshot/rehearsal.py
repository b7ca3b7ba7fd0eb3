"""Running a module and its exported graph on the examples, to find what export has left out.

Export runs the Python code once, and records only the operators. It drops a counter, a tensor that
is kept for the next call, a draw from `random` and a `manual_seed`, and says nothing.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fastfx.errors import FastfxError
from fastfx.torch.dialect import settings
from fastfx.torch.dialect.comparing import have_same_bits, rounding_difference
from fastfx.torch.dialect.copies import exact_copies, is_plain, storages_of
from fastfx.torch.dialect.tensors import obstacle, reachable_tensors, tensors_in
from fastfx.torch.snapshot.generators import keeping_generators
from fastfx.torch.snapshot.stand_in import stand_in

_CALLS = ("first", "second")
_FUSED = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
_LEAVES_OUT = "this {} cannot be frozen, because torch.export leaves out "
_KEEPS_STATE = _LEAVES_OUT + (
    "something that it does, such as keeping state outside its buffers, drawing from `random` or "
    "setting a seed: use fastfx.fold_constants"
)
_FUSES = _LEAVES_OUT + (
    "the fused path of a transformer module that has parametrizations or parts of your own: call "
    "torch.backends.mha.set_fastpath_enabled(False) first, or use fastfx.fold_constants"
)
_SETS = _LEAVES_OUT + (
    "a setting that its code makes and that changes its rounding, such as sdpa_kernel or "
    "enable_grad: move it out of the model, or use fastfx.fold_constants"
)


class _OnCopies(TorchDispatchMode):
    """Runs each operator on the copies of its operands, and zeroes uninitialized memory.

    Code that reaches a tensor through a global or a closure thus uses the same copy as the rest.

    Attributes:
        outputs: Those of each call that has run.
        fused: How often a transformer module has taken its fused path.
        settings: The grad modes and global settings under which operators have run.
        attention: The kernels that attention has used.
    """

    supports_higher_order_operators = True

    def __init__(self, copies: dict[int, Tensor]) -> None:
        super().__init__()
        self._copies, self.fused = copies, 0
        self.outputs: list[list[Any]] = []
        self.settings: set[Any] = set()
        self.attention: set[Any] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(lambda x: self._copies.get(id(x), x), (args, kwargs or {}))
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        self.fused += func.__name__.startswith(_FUSED)
        self.settings.add((torch.is_grad_enabled(), settings.settings()))
        if func.__name__.startswith("_scaled_dot_product"):
            self.attention.add(func)
        if func.namespace == "aten" and "empty" in func.__name__ and is_plain(result):
            result.untyped_storage().fill_(0)
        return result


class _OnlyOnCopies(_OnCopies):
    """Raises before an operator could write to a tensor that is neither a copy nor a result."""

    def __init__(self, copies: dict[int, Tensor]) -> None:
        super().__init__(copies)
        self._writable = weakref.WeakSet(storages_of(copies))

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_literal = func is torch.ops.aten.lift_fresh.default
        others = (
            set()
            if is_literal
            else {x for x in storages_of((args, kwargs)) if x not in self._writable}
        )
        if others and isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            raise FastfxError(f"{func} may write to a tensor that has no copy")
        result = super()._run(func, args, kwargs)
        self._writable |= storages_of(result) - others
        return result


def warm_up(model: nn.Module, examples: Any) -> None:
    """Call a copy of a model, to fill the caches outside it, such as a function's `lru_cache`.

    Export would fill them with fake tensors, which the model's later calls would then read.
    """
    with settings.unobserved(), torch.no_grad():
        _run_on_copies(model, reachable_tensors(model), examples, _OnlyOnCopies, calls=1)


def rehearse(model: nn.Module, captured: fx.GraphModule, examples: Any, *, exact: bool) -> None:
    """Raise FastfxError if two calls of a graph give other results than the model's would.

    Both run on copies of the weights, one after the other. If a call raises, no result is silently
    wrong. With `exact`, they must also take the same fused paths, which round differently, and
    give the same bits if the model makes a setting that the graph does not.
    """
    tensors = reachable_tensors([model, tensors_in(captured)])

    def run_both(*, gradients: bool) -> list[_OnCopies]:
        with settings.unobserved(), torch.set_grad_enabled(gradients):
            return [_run_on_copies(each, tensors, examples) for each in (captured, model)]

    asks = captured.graph.find_nodes(op="call_function", target=torch.is_grad_enabled)
    graph, original = run_both(gradients=bool(asks) and torch.is_grad_enabled())
    is_unfused = original.fused > graph.fused and len(original.outputs) == len(graph.outputs)
    cause = (_FUSES if is_unfused else _KEEPS_STATE).format(type(model).__name__)
    if exact and is_unfused:
        raise FastfxError(cause)
    for call, got, want in zip(_CALLS, graph.outputs, original.outputs, strict=False):
        for index, pair in enumerate(zip(got, want, strict=False)):
            rounding_difference(
                f"{cause}. In the {call} call on the examples, output {index}", *pair
            )
    if exact and not original.settings <= graph.settings:
        for first, second in (graph, original), run_both(gradients=True):
            is_alike = all(map(have_same_bits, first.outputs, second.outputs))
            if not is_alike or first.attention != second.attention:
                raise FastfxError(_SETS.format(type(model).__name__))


def _run_on_copies(
    module: nn.Module,
    tensors: list[Tensor],
    examples: Any,
    mode: type[_OnCopies] = _OnCopies,
    calls: int = len(_CALLS),
) -> _OnCopies:
    copies = exact_copies(tensors)
    for tensor in tensors:
        if id(tensor) not in copies:
            with suppress(Exception), torch.inference_mode(False):
                copies[id(tensor)] = copy.deepcopy(tensor)
    with (
        keeping_generators((module, tensors, examples)),
        stand_in(module, copies) as module,
        mode(copies) as run,
        suppress(Exception),
    ):
        for _ in range(calls):
            args, kwargs = _copied(examples)
            outputs = pytree.tree_leaves(_copied(module(*args, **kwargs)))
            run.outputs.append([output for output in outputs if _is_comparable(output)])
    return run


def _is_comparable(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and not obstacle(value))


def _copied(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)
