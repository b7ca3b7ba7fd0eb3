"""The onnx package's node tests, with their inputs turned into initializers and then folded."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import fastfx.onnx


def as_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def with_constant_inputs(case):
    """Return the case's model with an initializer for every input that can have one."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = max(model.ir_version, 4)
    del model.graph.input[:]
    for declared, value in zip(case.model.graph.input, case.data_sets[0][0], strict=True):
        if declared.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(as_array(value), declared.name))
        else:
            model.graph.input.append(declared)
    return model


def matches(case, got, want):
    """Compare as the onnx package's own runner does, but integers and strings exactly."""
    if want.dtype.kind in "OU":
        return got.tolist() == want.tolist()
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if want.dtype.kind not in "fV":
        return np.array_equal(got, want)
    rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
    return np.allclose(got.astype("f8"), want.astype("f8"), rtol, case.atol, equal_nan=True)


def outcome(case):
    model = with_constant_inputs(case)
    folded = fastfx.onnx.fold(model)
    onnx.checker.check_model(folded)
    stored = {tensor.name: tensor for tensor in folded.graph.initializer}
    results = {
        index: numpy_helper.to_array(stored[output.name])
        for index, output in enumerate(folded.graph.output)
        if output.name in stored
    }
    expected = case.data_sets[0][1]
    if all(matches(case, got, as_array(expected[index])) for index, got in results.items()):
        return "folded" if len(results) == len(expected) else "left"
    return "wrong"


@pytest.fixture(scope="module")
def outcomes():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        cases = collect_testcases(None)
    return {case.name: outcome(case) for case in cases}


def test_none_is_wrong(outcomes):
    assert [name for name, result in outcomes.items() if result == "wrong"] == []


def test_most_fold(outcomes):
    assert list(outcomes.values()).count("folded") >= 0.6 * len(outcomes)
