"""Where the onnx package may infer other sizes than runtimes give, so that none is folded."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx.kernels import Declined
from fastfx.onnx.model import Model
from fastfx.onnx.operators import Operator

_INT32_MAX = 2**31 - 1
_INT32, _INT64 = 6, 7  # TensorProto.DataType


def is_doubtful(model: Model, node: Node) -> bool:
    """Tell whether a call's output shapes may be inferred wrongly."""
    rule = _RULES.get(node.target.standard)
    if rule is None:
        return False
    try:
        return bool(rule(model, node, node.target.values()))
    except (Declined, TypeError):  # Its attributes come from a caller, or are malformed.
        return True


def garbles_sizes(model: Model, node: Node) -> bool:
    """Tell whether inference, in following sizes through a call, may get their values wrong.

    It takes every Cast to keep them, and every tensor of sizes to be a flat list.
    """
    kind = node.target.standard
    try:
        if kind == "Cast":
            return node.target.values().get("to") not in (_INT32, _INT64)
        return kind == "Unsqueeze" and not _wraps_one_size(model, node)
    except (Declined, TypeError):
        return True


def _wraps_one_size(model: Model, unsqueeze: Node) -> bool:
    """Tell whether an Unsqueeze makes a vector of one size that was picked out of a shape."""
    if not (unsqueeze.args and _calls(pick := unsqueeze.args[0], "Gather") and len(pick.args) == 2):
        return False
    index = model.small_value(pick.args[1])
    axes = unsqueeze.target.values().get("axes", model.small_value(unsqueeze.args[-1]))
    is_one_size = _calls(pick.args[0], "Shape") and index is not None and index.ndim == 0
    return is_one_size and axes is not None and np.size(axes) == 1


def _calls(node: Node | None, op_type: str) -> bool:
    return node is not None and type(node.target) is Operator and node.target.standard == op_type


def _pool(model: Model, node: Node, attributes: dict[str, Any]) -> Any:
    # Runtimes drop a last window that starts in the padding, and pad without the dilations.
    dilated = any(dilation != 1 for dilation in attributes.get("dilations", ()))
    return attributes.get("ceil_mode") or (dilated and "SAME" in attributes.get("auto_pad", ""))


def _resize(model: Model, node: Node, attributes: dict[str, Any]) -> Any:
    # Runtimes scale in float32 and inference in double, which agree only if nothing is rounded.
    if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return True
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return True
    if len(node.args) == 4 and node.args[3] is not None:
        return False  # The sizes are given.
    scales = model.small_value(node.args[:3][-1]) if len(node.args) > 1 else None
    return scales is None or not np.isfinite(scales).all() or np.any(scales % (1 / 16))


def _slice(model: Model, node: Node, attributes: dict[str, Any]) -> Any:
    # Going backwards, runtimes take the largest integer to mean "all the way".
    if len(node.args) < 5 or node.args[4] is None:
        return False
    ends, steps = model.small_value(node.args[2]), model.small_value(node.args[4])
    forwards = steps is not None and np.all(steps > 0)
    return not forwards and (ends is None or np.any(ends >= _INT32_MAX))


def _squeeze(model: Model, node: Node, attributes: dict[str, Any]) -> Any:
    # Runtimes take an empty list of axes for none. The oldest inference needs them in order.
    axes = attributes.get("axes", model.small_value(node.args[1]) if node.args[1:] else None)
    if axes is None:
        return False
    listed = [0, *np.ravel(axes)]
    return len(listed) == 1 or ((node.target.opset or 0) < 11 and listed != sorted(listed))


_RULES = {
    "AveragePool": _pool,
    "LpPool": _pool,
    "MaxPool": _pool,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": _squeeze,
    "Upsample": _resize,
}
