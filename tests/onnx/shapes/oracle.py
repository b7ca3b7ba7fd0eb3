"""Compare what is inferred of a model's outputs with what onnxruntime computes."""

import numpy as np
from onnx import helper

from fastfx.onnx.io.loading import load_bytes
from fastfx.onnx.shapes.inference import Inference
from fastfx.onnx.shapes.sizes import Symbolic


def value_of(size, values):
    """Evaluate a size, given the value of some symbols. Return None if it has another."""
    if not isinstance(size, Symbolic):
        return size
    total = 0
    for monomial, term in size.terms.items():
        for symbol in monomial:
            if symbol.function is not None:
                operands = [value_of(operand, values) for operand in symbol.operands]
                values[symbol] = None if None in operands else symbol.function(*operands)
            if values.get(symbol) is None:
                return None
            assert symbol.low <= values[symbol] <= symbol.high
            term *= values[symbol]
        total += term
    return total


def _matches(size, actual, values):
    """Assert that a size is right, and tell if it was known. A lone new symbol takes the value."""
    if isinstance(size, Symbolic):
        assert size.low <= actual <= size.high, (size, size.low, actual)
    if (value := value_of(size, values)) is not None:
        assert value == actual, (size, value, actual)
        return True
    (monomial, factor), *others = size.terms.items()
    if factor == len(monomial) == 1 and not others and monomial[0].function is None:
        values[monomial[0]] = actual
    return False


def check_outputs(proto, feeds, results):
    """Assert that no fact about an output is false. Return which dimensions of each are known."""
    model = load_bytes(proto.SerializeToString())
    inference, values = Inference(model), {}
    for node, port in model.main.inputs.items():
        for size, actual in zip(inference[node].shape, feeds[port.label].shape, strict=True):
            _matches(size, actual, values)
    known = []
    for node, result in zip(model.main.end.args, results, strict=True):
        facts = inference[node]
        if not isinstance(result, np.ndarray):  # an optional output that was not computed
            known.append(None)
            continue
        assert facts.element_type in (0, helper.np_dtype_to_tensor_dtype(result.dtype))
        pairs = facts.shape is not None and zip(facts.shape, result.shape, strict=True)
        known.append([_matches(*pair, values) for pair in pairs] if pairs else None)
        if facts.elements is not None and result.dtype.kind in "ib":
            for pair in zip(facts.elements.ravel().tolist(), result.ravel().tolist(), strict=True):
                _matches(*pair, values)
    return known
