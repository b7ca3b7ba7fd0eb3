"""Keep a node's sharding specs in step with the names of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping

from fastfx.onnx.proto import fields as F
from fastfx.onnx.proto.wire import Message, field

_SPEC = 2  # NodeDeviceConfigurationProto
_TENSOR_NAME = 1  # ShardingSpecProto


def rename_sharded(rest: bytes, names: Mapping[bytes, bytes]) -> bytes:
    """Rename the tensors in a node's device configurations, and drop the specs of all others."""
    node = Message(rest)
    pieces = [node.without(F.NODE_DEVICES)]
    for configuration in map(Message, node.strings(F.NODE_DEVICES)):
        specs: dict[bytes, bytes] = {}  # Two inputs may have become one.
        for spec in map(Message, configuration.strings(_SPEC)):
            if name := names.get(spec.string(_TENSOR_NAME)):
                renamed = field(_TENSOR_NAME, name) + spec.without(_TENSOR_NAME)
                specs.setdefault(name, field(_SPEC, renamed))
        pieces.append(
            field(F.NODE_DEVICES, b"".join([configuration.without(_SPEC), *specs.values()]))
        )
    return b"".join(pieces)
