"""Whether the receiver of a `call_method` node is a tensor, which its name alone does not tell.

`sink.put(x)` may be `Tensor.put`, which is pure, or `Queue.put`, which is not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from fastfx.analysis.python_effects import python_effect, words
from fastfx.torch.dialect.effects.operators import dispatcher_operator
from fastfx.torch.fx.modules import package_of

# Names that belong to array libraries, and that no container, stream or logger gives an action.
ARRAY_METHODS = words("""
    abs acos addcdiv addcmul addmm all amax amin any argmax argmin argsort asin atan atan2 baddbmm
    bfloat16 bitwise_and bitwise_not bitwise_or bmm bool broadcast_to ceil chunk clamp clamp_max
    clamp_min clone conj contiguous cos cosh cpu cuda cumprod cumsum detach diag diagonal dim div
    dot double eq erf exp expand expand_as expm1 flatten float floor floor_divide fmod gather ge gt
    half index_select int isfinite isinf isnan item le lerp log10 log1p log2 log_softmax logical_and
    logical_not logical_or logsumexp long lt masked_fill matmul max maximum mean min minimum mm
    movedim mul mv nan_to_num narrow ndimension ne neg new_empty new_full new_ones new_tensor
    new_zeros nonzero norm numel outer permute pow prod reciprocal relu remainder repeat
    repeat_interleave reshape reshape_as rsqrt sigmoid sign sin sinh size softmax split sqrt square
    squeeze std stride sum swapaxes t tan tanh tensor_split tile to tolist topk transpose tril triu
    type_as unbind unflatten unfold unsqueeze var view view_as
""")
_TENSORS_ALONE = {name for name in ARRAY_METHODS - {"split"} if not hasattr(np.ndarray, name)}
_CONVERSIONS = words("bfloat16 cpu cuda double float half to")
Lookup = Callable[[str], Any]  # from a dotted target to what it names
_UNDECLARED: Any = object()


def _is_torchs(target: Any) -> bool:
    return package_of(getattr(dispatcher_operator(target), "__module__", None)) == "torch"


class Receivers:
    """Judges method calls, and remembers which nodes give tensors."""

    def __init__(self) -> None:
        self._tensors: dict[Any, bool] = {}

    def is_tensor_method(self, node: Any, attribute: Lookup) -> bool:
        """Tell whether the effect of the tensor method of this name holds for a call."""
        receiver: Any = node.args[0] if node.args else None
        if not hasattr(receiver, "op"):
            return isinstance(receiver, Tensor)
        if receiver.op == "get_attr":
            return isinstance(attribute(receiver.target), Tensor)
        # A trailing underscore is PyTorch's own way to name a write.
        if node.target.endswith("_") or (node.target in ARRAY_METHODS and not _may_convert(node)):
            return True
        if receiver not in self._tensors:
            for each in node.graph.nodes:
                self._tensors[each] = self._is_tensor(each, attribute)
        return self._tensors.get(receiver, False)

    def _is_tensor(self, node: Any, attribute: Lookup) -> bool:
        """Tell whether a node gives a tensor or a tuple of them. Its inputs have been judged."""
        if node.op == "get_attr":
            return isinstance(attribute(node.target), Tensor)
        example = node.meta.get("example_value", node.meta.get("val", _UNDECLARED))
        if example is not _UNDECLARED:
            return isinstance(example, Tensor)
        if node.type is Tensor or _works_on_tensors(node, attribute):
            return True
        if node.op == "call_method" or python_effect(node.target):
            return any(self._tensors.get(each) for each in node.all_input_nodes)
        return any(
            _works_on_tensors(user, attribute) and user.args and user.args[0] is node
            for user in node.users
        )


def _works_on_tensors(node: Any, attribute: Lookup) -> bool:
    if node.op == "call_module":
        return _is_torchs(type(attribute(node.target)))
    if node.op == "call_method":
        return node.target in _TENSORS_ALONE and not _may_convert(node)
    return node.op == "call_function" and _is_torchs(node.target)


def _may_convert(node: Any) -> bool:
    """Tell whether a call may convert a module in place: `layer.to(x)`, with its result unused."""
    while node.op == "call_method" and node.target in _CONVERSIONS and len(node.users) <= 1:
        if not node.users:
            return True
        (node,) = node.users
    return False
