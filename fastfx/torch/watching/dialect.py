"""The torch dialects for folds that must notice when their sources change."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx._lazy_graph_module import _LazyGraphModule

from fastfx.analysis.dialect import UNKNOWN, Effect
from fastfx.passes.fold.plan import FoldPlan
from fastfx.torch.dialect import tensors
from fastfx.torch.dialect.dialect import GRAPH_MODULES, TorchDialect, has_generated_forward
from fastfx.torch.dialect.effects.modules import functions_called_by
from fastfx.torch.dialect.settings import caches_casts, computing_constants
from fastfx.torch.fx.modules import HOOKS
from fastfx.torch.watching.assumptions import Assumptions
from fastfx.torch.watching.costs import WeightCosts
from fastfx.torch.watching.patches import functions_named_by, is_foreign, patched_method
from fastfx.torch.watching.stamps import Stamp

_CACHED = (
    "autocast may use a cached cast of its weight, which a write leaves as it was: use "
    "inference_mode, requires_grad_(False), cache_enabled=False or trust_versions=True"
)


class LiveDialect(TorchDialect):
    """Folds only weights that each call can check. Constants follow the caller's autocast.

    It adds the names that it looks up, on the root or in PyTorch, to `guard`.
    """

    def __init__(self, root: Any, guard: Assumptions, *, trust_versions: bool) -> None:
        super().__init__(root, trainable=True)
        self.guard, self.trust_versions = guard, trust_versions
        self._patches: dict[type, str | None] = {}

    def read(self, holder: dict[str, Any], name: str) -> Any:
        self.guard.hold(holder, name)
        return holder[name]

    def target_effect(self, op: str, target: Any) -> Effect | None:
        effect = super().target_effect(op, target)
        if effect is not None and effect.unknown:
            return effect
        if op == "call_method":
            self.guard.hold_attribute(nn.Parameter, target)
            target = getattr(nn.Parameter, target, None)
        is_patched = any(is_foreign(self.read(*place)) for place in functions_named_by(target))
        return UNKNOWN if is_patched else effect

    def costs(self) -> WeightCosts:
        return WeightCosts(self, trust_versions=self.trust_versions)

    def obstacle(self, tensor: Tensor) -> str | None:
        if (kind := type(tensor)) not in self._patches:
            self._patches[kind] = patched_method(*map(vars, kind.__mro__))
        if name := self._patches[kind] or patched_method(vars(tensor)):
            return f"its {name} method is monkeypatched"
        reason = super().obstacle(tensor) or why_unwatchable(tensor, self.trust_versions)
        if not (reason or self.trust_versions) and tensor.requires_grad:
            return _CACHED if tensor.dtype is torch.float32 and caches_casts("cpu") else None
        return reason

    def evaluating(self) -> AbstractContextManager[Any]:
        return computing_constants(keep_autocast=True)


class WatchingDialect(LiveDialect):
    """Also adds the weights and modules that it reads from the root to `guard`."""

    def __init__(self, root: Any, guard: Assumptions, *, trust_versions: bool) -> None:
        super().__init__(root, guard, trust_versions=trust_versions)
        self._stamps: dict[int, Stamp] = {}
        self._classes: set[type] = set()

    def obstacle(self, tensor: Tensor) -> str | None:
        self.guard.hold_class(type(tensor))
        return super().obstacle(tensor)

    def memory_keys(self, tensor: Tensor) -> tuple[Hashable, ...]:
        # A tensor that is written could later be pointed at the memory of one that is folded.
        if id(tensor) not in self._stamps and tensors.obstacle(tensor) is None:
            self._stamp(tensor)
        return super().memory_keys(tensor)

    def rely_on_module(self, module: Any) -> None:
        if isinstance(module, GRAPH_MODULES):
            hold_forward(self.guard, module)
        else:
            self._rely_on_class(type(module))
        self.guard.hold_all(vars(module))
        if isinstance(module, nn.Module):
            self.guard.hold_attribute(module, "__class__")
            for name in ("_parameters", "_buffers", "_modules", *HOOKS):
                self.guard.hold_all(vars(module)[name])
            for child in module.children():
                self.rely_on_module(child)

    def _rely_on_class(self, kind: type) -> None:
        if kind not in self._classes:
            self._classes.add(kind)
            self.guard.hold_class(kind)
            for home, name in functions_called_by(kind):
                self.guard.hold(vars(home), name)

    def load(self, node: Any) -> Any:
        value = self.source(node)
        self._watch(value)
        if not isinstance(value, Tensor):
            return value
        # A view of the weight itself would keep it in use, which `swap_tensors` refuses.
        alias = value.detach()
        return alias.requires_grad_() if value.requires_grad and not value.is_inference() else alias

    def function(self, op: str, target: Any) -> Callable[..., Any]:
        if op == "call_module":
            self._watch(self.attribute(target))
        return super().function(op, target)

    def settle(self, plan: FoldPlan) -> dict[Any, list[Tensor]]:
        """Go on watching only the contents that a plan read. Return the tensors of each source."""
        sources = {node: self._watchable(self.source(node)) for node in plan.sources()}
        read = {id(tensor): tensor for node in plan.copied_sources() for tensor in sources[node]}
        for key, stamp in self._stamps.items():
            if key in read:
                stamp.confirm(read[key])
            else:
                stamp.unwatch()
        return sources

    def _watch(self, source: Any) -> None:
        """Note the contents of a source before they are read, so that no write can slip by."""
        for tensor in self._watchable(source):
            self._stamp(tensor).watch(tensor, self.trust_versions)

    def _watchable(self, source: Any) -> list[Tensor]:
        """Return a source's tensors, less those that a nested graph holds but cannot have read."""
        if isinstance(source, Tensor):
            return [source]
        return [
            tensor
            for tensor in tensors.tensors_in(source)
            if not (tensors.obstacle(tensor) or why_unwatchable(tensor, self.trust_versions))
        ]

    def _stamp(self, tensor: Tensor) -> Stamp:
        stamp = self._stamps.get(id(tensor))
        if stamp is None:
            stamp = self._stamps[id(tensor)] = Stamp(tensor)
            self.guard.hold_stamp(tensor, stamp)
        return stamp


def why_unwatchable(tensor: Tensor, trust_versions: bool) -> str | None:
    """Say why a call could not tell whether a weight has changed, or return None if it can."""
    if tensor.is_cpu:
        return None
    if tensor.is_inference():
        return "its weight has no version counter: load the model outside inference_mode"
    if not trust_versions:
        return "checking a weight on an accelerator would wait for it: pass trust_versions=True"
    return None


def hold_forward(guard: Assumptions, module: Any) -> None:
    """Assume that a GraphModule, of either kind, goes on running the graph that it has now."""
    if isinstance(module, _LazyGraphModule):  # Its `recompile` changes only its class.
        module.real_recompile()
    if isinstance(module, fx.GraphModule):
        guard.hold_result(has_generated_forward, module)
    for name in ("_graph", "_code", "forward"):
        guard.hold(vars(module), name)
