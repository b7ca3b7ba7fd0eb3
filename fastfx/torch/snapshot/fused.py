"""Keeping PyTorch's transformer modules as calls in an exported graph.

Without gradients they take a fused path, which rounds differently and gives zeros at padded
positions. Export records only the other path. A module that is called chooses as the original does.
"""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from fastfx.errors import FastfxError
from fastfx.torch.dialect.effects.modules import stock_effect
from fastfx.torch.dialect.tensors import SCALARS, reachable, tensors_in
from fastfx.torch.fx.modules import is_valid_target

_FUSING = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_PADS_WITH_ZEROS = (
    "a {} that has hooks or parts of your own cannot be frozen with a padding mask, because "
    "torch.export leaves out the zeros that it gives at padded positions: construct it with "
    "enable_nested_tensor=False, or use fastfx.fold_constants"
)

# Export records this operator in place of a call. It gives tensors like those in `_results`.
_LIBRARY = torch.library.Library("fastfx_snapshot", "DEF")
_LIBRARY.define("call_module(int index, Tensor[] inputs) -> Tensor[]")
_CALL = torch.ops.fastfx_snapshot.call_module.default
_results: ContextVar[list[Tensor]] = ContextVar("results")
torch.library.register_fake(
    _CALL, lambda *_: [*map(torch.empty_like, _results.get())], lib=_LIBRARY
)


class FusedCalls:
    """The calls of a model's transformer modules, from before its export to after it."""

    def __init__(self) -> None:
        # Each call's target, its module, and its arguments with `...` for each tensor.
        self._calls: list[tuple[str, nn.Module, Any]] = []

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        """Have an export of the model record one operator for each call."""
        parts = list(filter(_may_fuse, reachable(model)))
        paths = {id(part): path or "module" for path, part in model.named_modules()}
        # If a model has a module twice, export calls proxies, which share their modules' dicts.
        known = {}
        for index, part in enumerate(parts):
            if not stock_effect(stock := _as_stock(part)).unknown:
                path = paths.get(id(part))
                target = path if path and is_valid_target(path) else f"_called_{index}"
                weights = {id(tensor): tensor for tensor in tensors_in(stock)}
                known[id(vars(part))] = part, target, copy.deepcopy(stock, weights)
        thread = threading.get_ident()

        def wrap(usual: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(usual)
            def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
                # Dynamo traces the bodies of control flow, also in the original.
                if torch.compiler.is_dynamo_compiling() or threading.get_ident() != thread:
                    return usual(module, *args, **kwargs)
                call = functools.partial(usual, module)
                if id(vars(module)) in known:
                    part, target, kept = known[id(vars(module))]
                    if _is_unchanged(_as_stock(part), kept):
                        return self._record(target, kept, call, args, kwargs)
                if _pads_with_zeros(
                    module, inspect.signature(call).bind(*args, **kwargs).arguments
                ):
                    raise FastfxError(_PADS_WITH_ZEROS.format(type(module).__name__))
                return call(*args, **kwargs)

            return forward

        with ExitStack() as stack:
            for kind in set(map(_stock_class, parts)):
                stack.enter_context(mock.patch.object(kind, "forward", wrap(kind.forward)))
            yield

    def _record(
        self, target: str, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        index, arguments = len(self._calls), (args, kwargs)
        self._calls.append((target, module, pytree.tree_map_only(Tensor, lambda _: ..., arguments)))
        # The module will be called, so what its code asks about sizes needs no guard.
        fake_mode: Any = TracingContext.get().fake_mode
        with disable_proxy_modes_tracing(), fake_mode.shape_env.suppress_guards():
            result = call(*args, **kwargs)
        token = _results.set(_tensors(result))
        try:
            recorded = iter(_CALL(index, _tensors(arguments)))
        finally:
            _results.reset(token)
        return pytree.tree_map_only(Tensor, lambda _: next(recorded), result)

    def restore(self, exported: fx.GraphModule) -> None:
        """Turn each of those operators, in a graph and its regions, into a call of the module."""
        for owner in [each for each in exported.modules() if isinstance(each, fx.GraphModule)]:
            if nodes := owner.graph.find_nodes(op="call_function", target=_CALL):
                for node in nodes:
                    self._restore(owner, node)
                owner.recompile()

    def _restore(self, owner: fx.GraphModule, node: Any) -> None:
        index, inputs = node.args[0], iter(node.args[1])
        node.op, (node.target, module, arguments) = "call_module", self._calls[index]
        node.args, node.kwargs = pytree.tree_map(
            lambda x: next(inputs) if x is ... else x, arguments
        )
        node._rename(node.target.replace(".", "_"))
        owner.add_submodule(node.target, module)
        if not isinstance(module, nn.MultiheadAttention):  # The others return a bare tensor.
            node.meta["val"] = node.meta["val"][0]
            for item in list(node.users):
                item.replace_all_uses_with(node)
                owner.graph.erase_node(item)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _may_fuse(module: Any) -> bool:
    if not (issubclass(type(module), _FUSING) and torch.backends.mha.get_fastpath_enabled()):
        return False
    return any(
        isinstance(part, nn.MultiheadAttention) and part.batch_first and not part.training
        for part in module.modules()
    )


def _stock_class(module: nn.Module) -> type[nn.Module]:
    return next(kind for kind in _FUSING if isinstance(module, kind))


def _as_stock(module: nn.Module) -> nn.Module:
    """Return what PyTorch's own `forward` sees of a module: for a subclass, one of its base.

    The subclass's further members are for its own code, which export records.
    """
    kind = _stock_class(module)
    own = {*vars(nn.Module()), *vars(kind), *kind.__init__.__code__.co_names}
    added = {
        name for base in type(module).__mro__ if base not in kind.__mro__ for name in vars(base)
    }
    if any(name != "forward" and not name.startswith("__") for name in added & own):
        return module
    stock = object.__new__(kind)
    vars(stock).update({name: value for name, value in vars(module).items() if name in own})
    for name in "_parameters", "_buffers", "_modules":
        vars(stock)[name] = {key: x for key, x in vars(stock)[name].items() if key in own}
    # Export records the module's own hooks. Only a layer chooses its path by them.
    if kind is not nn.TransformerEncoderLayer:
        vars(stock).update({name: x for name, x in vars(nn.Module()).items() if "hook" in name})
    return stock


def _is_unchanged(now: Any, was: Any) -> bool:
    """Tell whether the model's code has left a module as it was. Export has faked its weights."""
    if isinstance(was, nn.Module):
        return type(now) is type(was) and _is_unchanged(vars(now), vars(was))
    if isinstance(was, dict):
        return now.keys() == was.keys() and all(_is_unchanged(now[key], was[key]) for key in was)
    if isinstance(was, Tensor) and isinstance(now, FakeTensor):
        return now is now.fake_mode.from_tensor(was, static_shapes=True)
    return now is was or (type(now) is type(was) in (*SCALARS, tuple, set) and now == was)


def _pads_with_zeros(module: Any, arguments: dict[str, Any]) -> bool:
    """Tell whether a call is an encoder's that may turn a padded batch into a nested tensor."""
    if not (getattr(module, "use_nested_tensor", False) and _may_fuse(module)):
        return False
    return arguments.get("src_key_padding_mask") is not None and arguments.get("mask") is None
