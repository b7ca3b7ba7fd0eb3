"""The GraphModule that `freeze` returns."""

from __future__ import annotations

import copy
import pkgutil
from typing import Any, Final

import torch
from torch import fx

from fastfx.torch.fx.pickling import Call, copy_hooks, exact_reduction

CONSTANT_PREFIX: Final = "_FX_CONST_FOLDED_ATTRS"


class FrozenModule(fx.GraphModule):
    """A GraphModule whose copies and pickles do exactly what it does, however often they are made.

    A pickle needs only PyTorch: where fastfx is not imported, it gives a plain GraphModule.
    PyTorch would pickle that by tracing its source, so it refuses where that could change it.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        plain, arguments, state = exact_reduction(self)
        package = Call(Call(pkgutil.resolve_name, ("sys:modules.get",)), ("fastfx",))
        if not _survives_tracing(self):
            # Pickle cannot find this class, and names it in its error. Copies keep `meta`.
            refusal = Call(type, ("import_fastfx_before_loading_to_save_this_again", (), {}))
            state = {**state, "meta": {"saved_by": Call(getattr, (package, "__name__", refusal))}}
        return Call(getattr, (package, "_FrozenModule", plain)), arguments, state

    def __copy__(self) -> FrozenModule:
        return self._finish_copy(FrozenModule(self, copy.deepcopy(self.graph)))

    def __deepcopy__(self, memo: dict[int, Any]) -> FrozenModule:
        return self._finish_copy(super().__deepcopy__(memo))

    def _finish_copy(self, other: Any) -> Any:
        """Give a copy what a new GraphModule does not take from its root."""
        copy_hooks(self, other)
        type(other).__name__ = type(self).__name__
        if "report" in vars(type(self)):
            type(other).report = self.report
        return other

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Give out contiguous copies of constants and of repeated weights, as safetensors requires.

        The module keeps its strides, since they choose the kernels.
        """
        state, seen = super().state_dict(*args, **kwargs), set()
        for name, value in self.named_parameters(remove_duplicate=False):
            key = kwargs.get("prefix", "") + name
            is_copied = id(value) in seen or name.startswith(CONSTANT_PREFIX)
            if is_copied and state.get(key, value) is not value:  # Not with `keep_vars`.
                state[key] = value.detach().clone(memory_format=torch.contiguous_format)
            seen.add(id(value))
        return state


def _survives_tracing(module: fx.GraphModule) -> bool:
    """Tell whether torch.fx would record each call in a module's source as it is written."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    proxies: set[fx.Node] = set()
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            is_augmented = getattr(node.target, "__name__", None) in fx.graph.inplace_methods
            if is_augmented or node.target is torch._assert:
                return False
            if proxies.isdisjoint(node.all_input_nodes):
                return False
        if node.op != "get_attr" or node.target in parameters:
            proxies.add(node)
    return True


# Stored pickles ask the package for this name.
_FrozenModule = FrozenModule
