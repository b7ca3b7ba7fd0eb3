"""Find the nodes that even an exact rule must leave alone, because they compute in float16.

A runtime may keep float32 between float16 nodes. onnxruntime decides where to round by each node's
neighbours, so removing an Identity or moving a Shape to another tensor can change the last bit.
"""

from __future__ import annotations

from fastfx.ir.node import Node
from fastfx.onnx.model.model import Model
from fastfx.onnx.shapes.inference import Inference

_FLOAT16 = 10
_REASON = "a runtime picks where to round float16 by the nodes around"


def float16_nodes(model: Model, inference: Inference) -> dict[Node, str]:
    """Return the calls that may read or give float16, and those that use such a tensor's sizes."""
    types = {node: inference[node].element_type for node in model.graph.nodes}
    if _FLOAT16 not in types.values():
        return {}
    found: dict[Node, str] = {}
    for node in types:
        if node.op != "call_function":
            continue
        for value in (node, *node.all_input_nodes):
            is_size = value in found and inference[value].symbolic is not None
            if is_size or types[value] in (0, _FLOAT16):
                found[node] = _REASON
    return found
