"""The torch dialect for folds that must notice when their sources change."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.fx._lazy_graph_module import _LazyGraphModule

from fastfx.passes.folding import Folding
from fastfx.passes.operators import words
from fastfx.torch import tensors
from fastfx.torch.dialect import TorchDialect, name_of
from fastfx.torch.effects.modules import HOOKS
from fastfx.torch.watching.ambient import computing_constants
from fastfx.torch.watching.contents import Watch, sparing_marks
from fastfx.torch.watching.guard import Guard, Stamp

_LARGE_TABLE = 4 << 20
_LOOKUPS = words("embedding index index_select getitem slice select narrow gather")


class Unwatchable(Exception):
    """A write to a tensor could go unnoticed, or noticing it would cost more than folding saves."""


class WatchingDialect(TorchDialect):
    """Puts all that it reads under `guard`. Constants follow the caller's autocast."""

    def __init__(self, root: Any, guard: Guard) -> None:
        super().__init__(root, trainable=True)
        self.guard = guard
        self._stamps: dict[int, Stamp] = {}
        self._watches: dict[int, Watch] = {}

    def read(self, holder: dict[str, Any], name: str) -> Any:
        self.guard.hold(holder, name)
        return holder[name]

    def memory_keys(self, tensor: Tensor) -> tuple[Hashable, ...]:
        # A tensor that is written could later be pointed at the memory of one that is folded.
        if id(tensor) not in self._stamps and tensors.obstacle(tensor) is None:
            self._stamp(tensor)
        return super().memory_keys(tensor)

    def rely_on_module(self, module: Any) -> None:
        if isinstance(module, _LazyGraphModule):  # Its `recompile` changes only its class.
            module.real_recompile()
            self.guard.hold(vars(type(module)), "forward")
        self.guard.hold_all(vars(module))
        if isinstance(module, nn.Module):
            self.guard.hold_attribute(module, "__class__")
            for name in ("_parameters", "_buffers", "_modules", *HOOKS):
                self.guard.hold_all(vars(module)[name])
            for child in module.children():
                self.rely_on_module(child)

    def evaluating(self) -> AbstractContextManager[Any]:
        return computing_constants(keep_autocast=True)

    def load(self, node: Any) -> Any:
        value = self.source(node)
        if not isinstance(value, Tensor):
            self._admit_all(value)
            return value
        if (
            not self._admit(value)
            and value.nbytes >= _LARGE_TABLE
            and all(map(_looks_up, node.users))
        ):
            raise Unwatchable("checking the whole table for changes would cost more than a lookup")
        # A view of the weight itself would keep it in use, which `swap_tensors` refuses.
        alias = value.detach()
        return alias.requires_grad_() if value.requires_grad and not value.is_inference() else alias

    def function(self, op: str, target: Any) -> Callable[..., Any]:
        function = super().function(op, target)
        if op != "call_module":
            return sparing_marks(target, function)

        def call(*args: Any, **kwargs: Any) -> Any:
            module = self.attribute(target)
            is_sealed = self._admit_all(module)
            if (
                isinstance(module, nn.Embedding)
                and not is_sealed
                and module.weight.nbytes >= _LARGE_TABLE
            ):
                raise Unwatchable("checking the whole table would cost more than a lookup")
            return function(*args, **kwargs)

        return call

    def explain(self, error: Exception) -> str:
        return str(error) if isinstance(error, Unwatchable) else super().explain(error)

    def watch(self, folding: Folding) -> tuple[dict[Any, list[Tensor]], int]:
        """Watch what a fold read. Return the tensors of each source, and the bytes this takes."""
        copied = set(folding.copied_sources())
        watched = {node: self._dense_tensors(self.source(node)) for node in folding.sources()}
        compared: set[int] = set()
        taken = 0
        for node, held in watched.items():
            for tensor in held:
                if node not in copied:
                    self._stamp(tensor)
                elif id(tensor) not in compared:
                    compared.add(id(tensor))
                    self._admit(tensor)
                    taken += self._watches[id(tensor)].keep()
        return watched, taken

    @staticmethod
    def _dense_tensors(source: Any) -> list[Tensor]:
        """A tensor that was loaded is dense, but a nested graph may hold others that it ignores."""
        if isinstance(source, Tensor):
            return [source]
        return [tensor for tensor in tensors.tensors_in(source) if not tensors.obstacle(tensor)]

    def _stamp(self, tensor: Tensor) -> Stamp:
        stamp = self._stamps.get(id(tensor))
        if stamp is None:
            stamp = self._stamps[id(tensor)] = Stamp(tensor)
            self.guard.hold_stamp(tensor, stamp)
        return stamp

    def _admit(self, tensor: Tensor) -> bool:
        """Start to watch a tensor, before any view of it is made, and tell if it is sealed."""
        watch = self._watches.get(id(tensor))
        if watch is None:
            watch = self._watches[id(tensor)] = Watch(tensor, self._stamp(tensor))
        if not watch.is_sealed and not tensor.is_cpu:
            raise Unwatchable("its memory is shared, so a write to it could go unnoticed")
        return watch.is_sealed

    def _admit_all(self, holder: Any) -> bool:
        held = self._dense_tensors(holder)
        return all([self._admit(tensor) for tensor in held])  # noqa: C419 - each must be admitted


def _looks_up(node: Any) -> bool:
    return name_of(node.target).strip("_") in _LOOKUPS
