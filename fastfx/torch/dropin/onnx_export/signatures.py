"""Recording a call of a standard ONNX operator, whose signature is derived only once."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from onnx_ir import Attr
from onnx_ir.schemas import OpSignature
from torch.onnx._internal.exporter import _building
from torch.onnx._internal.exporter._errors import GraphConstructionError

from fastfx.torch.upstream.originals import original

_EVAL = original("torch.onnx._internal.exporter._building:OpRecorder.eval")
_SIGNATURES: dict[tuple[str, int], OpSignature] = {}


def record_call(self: Any, schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if schema.domain:  # A custom operator's schema may be replaced.
        return _EVAL.because("not a standard operator")(self, schema, args, kwargs)
    try:
        key = (schema.name, schema.since_version)
        if key not in _SIGNATURES:
            _SIGNATURES[key] = OpSignature.from_op_schema(schema)
        signature = _SIGNATURES[key]
        inputs, attributes = _building._construct_named_inputs_and_attrs(signature, args, kwargs)
        for name, value in attributes.items():
            if isinstance(value, Attr) and value is signature.get(name).default:
                attributes[name] = copy.copy(value)  # Each node owns its attributes.
        count = _building._determine_output_number(signature, attributes)
        outputs = self._call_op(signature, inputs, attributes, count)
    except Exception as error:
        message = f"Error calling operator '{schema.name}' with args {args} and kwargs {kwargs}."
        raise GraphConstructionError(message) from error
    return outputs[0] if len(outputs) == 1 else outputs
