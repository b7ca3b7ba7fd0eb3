"""Bring the types that a file declares into line with what is proved of its values.

A wrong declaration does no harm while the checker cannot infer that value's shape. After a fold it
often can, and then it refuses the model. Declarations that are right stay as they were written.
"""

from __future__ import annotations

from functools import cache

from fastfx.analysis.python_effects import words
from fastfx.ir.node import Node
from fastfx.onnx.model.model import Model, Port
from fastfx.onnx.model.value_types import TensorType, contradicts, with_dims, with_type
from fastfx.onnx.shapes.inference import Inference

# The checker infers these from their inputs' shapes alone, so no new constant tells it more.
_ALWAYS_INFERRED = words("""
    Abs Add AveragePool BatchNormalization Cast Clip Concat Constant Conv Div Erf Exp Flatten Gather
    Gelu Gemm GlobalAveragePool HardSigmoid HardSwish Identity LayerNormalization LeakyRelu Log
    MatMul Max MaxPool Min Mul Neg Pow Relu Sigmoid Softmax Sqrt Sub Sum Tanh Transpose Where
""")


def correct_declarations(model: Model, refine: bool) -> list[str]:
    """Correct the declared types of all values, and return notes for the report.

    With `refine`, open dimensions also get the sizes that are proved.
    """
    if not refine and _ALWAYS_INFERRED.issuperset(model.counts):
        return []
    inference = Inference(model)
    values, ports = _declarations(model)
    declared = [*values.items(), *((node, port.info or b"") for port, node in ports.items())]
    proved = {node: inference[node].tensor_type() for node, _ in declared}
    # One wrong size shows that the file was made for other inputs, so no size in it is trusted.
    stale = any(contradicts(*pair) for pair in {(info, proved[node]) for node, info in declared})

    corrected = cache(_corrected)
    for node, info in values.items():
        origin = model.origins[node]
        # The checker takes a constant's shape from its declaration, even from one that has none.
        complete = refine or node.op == "get_attr"
        origin.scope.value_info[origin.name] = corrected(info, proved[node], complete, stale)
    outputs = set(model.main.outputs)
    for port, node in ports.items():
        is_inner = port not in outputs
        complete = refine or (is_inner and node.op == "get_attr")
        port.info = corrected(port.info or b"", proved[node], complete, is_inner and stale)
    return [
        f"the rank of output {port.label!r} is unknown, and onnx.checker demands one"
        for port in model.main.outputs
        if refine and _lacks_rank(port.info or b"")
    ]


def _declarations(model: Model) -> tuple[dict[Node, bytes], dict[Port, Node]]:
    """Return each value's `value_info`, and the value at each port but the model's inputs."""
    values: dict[Node, bytes] = {}
    ports: dict[Port, Node] = {}
    for node in model.graph.nodes:
        if (origin := model.origins.get(node)) is None:
            continue
        scope = origin.scope
        if info := scope.value_info.get(origin.name):
            values[node] = info
        if node is scope.end and not scope.is_function:
            ports.update(zip(scope.outputs, node.args, strict=False))
            if scope is not model.main:
                ports.update((port, value) for value, port in scope.inputs.items())
    return values, ports


def _corrected(info: bytes, proved: TensorType, complete: bool, distrust: bool) -> bytes:
    """Return a declaration that agrees with a proved type.

    Args:
        complete: Add what is proved and not declared.
        distrust: Drop the sizes that are declared and not proved.
    """
    declared = TensorType.read(info)
    if declared is None:  # A sequence, say, or no type at all.
        return proved.encode() if complete and not info and proved.element_type else info
    if not (complete or distrust or contradicts(info, proved)):
        return info
    if proved.dims is None:
        # The rank stays: onnxruntime needs that of a loop's counter.
        open_dims = declared.dims and (None,) * len(declared.dims)
        return with_type(info, declared._replace(dims=open_dims)) if distrust else info
    if distrust or declared.dims is None or len(declared.dims) != len(proved.dims):
        return with_type(info, declared._replace(dims=proved.dims))
    return with_dims(info, tuple(size if type(size) is int else None for size in proved.dims))


def _lacks_rank(info: bytes) -> bool:
    declared = TensorType.read(info)
    return not info if declared is None else declared.dims is None
