"""Decline the merges whose new weight the fold would not store.

The arithmetic on that weight would stay in the model, and run on every call.
"""

from __future__ import annotations

from fastfx.onnx.kernels import Declined
from fastfx.onnx.model.weights import value_of
from fastfx.onnx.rules.reading import Op, is_half, static_size
from fastfx.rewrite import NoMatch, Value

# A copy of so few elements usually fits the size budget, and costs little to compute if not.
_FEW_ELEMENTS = 1 << 14


def refuse_second_copy(op: Op, layer: Value, weight: Value, *operands: Value) -> None:
    """Decline unless merging some operands into a layer's weight frees the old weight.

    Layers that share a weight free it if all make the same merge. Each is declined until the last
    has asked, and the next sweep takes the others.
    """
    language, node = op.language, weight.node
    # In half precision, a merge that is not stored also leaves two Casts.
    if (static_size(weight.shape) or 0) <= _FEW_ELEMENTS and not is_half(weight):
        return
    if node.op == "get_attr":
        try:
            value_of(language.model.constants[node.target])
        except Declined as reason:
            raise NoMatch(f"the weight cannot be read: {reason}") from None
    elif not language.awaits_fold(node):
        raise NoMatch("the weight is computed from another, and a stored copy would be larger")
    merge = op.root.node.target, layer.node.target, *(value.node for value in operands)
    language.wanted_merges[layer.node] = merge
    for user in node.users:
        is_merged = language.awaits_fold(user) and op.value_of(user).is_constant
        if not is_merged and language.wanted_merges.get(user) != merge:
            raise NoMatch("the weight has another use, and would be stored twice")
