"""Nodes whose result is undefined, disputed or random are declined, each with its reason."""

# ruff: noqa: SIM905

import random

import ml_dtypes
import numpy as np
import pytest

from fastfx.onnx.kernels import NEWEST_OPSET, Declined, find
from tests.onnx.kernels.samples import OPERATORS, element_types, sample, versions


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def i64(*values):
    return np.array(values, np.int64)


NAN, INF = np.nan, np.inf
DECLINED = [
    ("Add", 17, [f32(1), i64(1)], {}, "different types"),
    ("Add", 17, [f32(1), f32(1)], {"broadcast": 1}, "broadcast"),
    ("Add", 17, [f32(1, 2), f32(1, 2, 3)], {}, "broadcast"),
    ("Add", 17, [np.array([True]), np.array([True])], {}, "bool"),
    ("Sqrt", 17, [i64(4)], {}, "int64"),
    ("Div", 17, [i64(1), i64(0)], {}, "by zero"),
    ("Div", 17, [i32(-(2**31)), i32(-1)], {}, "overflows"),
    ("Mod", 17, [i64(1), i64(0)], {}, "by zero"),
    ("Mod", 17, [f32(1), f32(2)], {}, "fmod"),
    ("Pow", 17, [i64(2), i64(-1)], {}, "negative or fractional"),
    ("Pow", 17, [i64(3), i64(38)], {}, "this large"),
    ("BitShift", 11, [np.uint8([1]), np.uint8([8])], {"direction": "LEFT"}, "width"),
    ("Max", 17, [f32(NAN), f32(1)], {}, "NaN"),
    ("Min", 17, [f32(0.0), f32(-0.0)], {}, "-0.0"),
    ("Clip", 17, [f32(INF), f32(0)], {}, "infinity"),
    ("Where", 17, [np.array(True), f32(-0.0), f32(1)], {}, "-0.0"),
    ("Cast", 17, [f32(NAN)], {"to": 7}, "out of range"),
    ("Cast", 17, [np.array([1, NAN, 1], ml_dtypes.bfloat16)], {"to": 7}, "out of range"),
    ("Cast", 17, [f32(2**63)], {"to": 7}, "out of range"),
    ("Cast", 17, [f32(-1)], {"to": 2}, "out of range"),
    ("Cast", 17, [np.array(1 + 2**-11 + 2**-40)], {"to": 10}, "through float32"),
    ("Cast", 17, [f32(1)], {"to": 8}, "format"),
    ("Cast", 19, [f32(1)], {"to": 17}, "quantized"),
    ("Dropout", 17, [f32(1), f32(0.5), np.array(True)], {}, "random"),
    ("Gather", 17, [f32(1, 2), i64(2)], {}, "out of range"),
    ("GatherElements", 17, [f32(1, 2), i64(-3)], {}, "out of range"),
    ("ScatterElements", 17, [f32(1, 2), i64(1, -1), f32(3, 4)], {}, "one place"),
    ("ScatterND", 17, [f32(1, 2), i64([0], [0]), f32(3, 4)], {}, "one place"),
    ("Reshape", 17, [f32(1, 2), i64(-2)], {}, "negative"),
    ("Squeeze", 17, [f32(1), i64()], {}, "empty list"),
    ("Squeeze", 13, [f32(1)], {"axes": [0]}, "axes"),
    ("Squeeze", 11, [f32(1), i64(0)], {}, "argument"),
    ("Transpose", 17, [f32([1])], {"perm": [0, -1]}, "permutation"),
    ("Slice", 17, [f32(1, 2), i64(0), i64(1), None, i64(0)], {}, "zero"),
    ("Slice", 17, [f32(1, 2), i64(1), i64(2**63 - 1), None, i64(-1)], {}, "INT_MAX"),
    ("Pad", 17, [f32(1, 2), i64(2, 0)], {"mode": "reflect"}, "reflect"),
    ("Range", 17, [f32(0), f32(1), f32(0.1)], {}, "round"),
    ("Range", 17, [i64(0), i64(1), i64(0)], {}, "step of zero"),
    ("OneHot", 9, [i64(-1), i64(2), f32(0, 1)], {}, "negative"),
    ("TopK", 17, [f32(1, 2), i64(2)], {"sorted": 0}, "unsorted"),
    ("ArgMax", 17, [f32(1, NAN)], {}, "NaN"),
    ("ReduceSum", 17, [i32(2**31 - 1, 1)], {}, "this large"),
    ("ReduceSum", 17, [np.float16([1, 1e-4])], {}, "every term"),
    ("ReduceMean", 17, [f32()], {}, "nothing"),
    ("ReduceMean", 17, [f32(3e38, 3e38)], {}, "huge"),
    ("LpNormalization", 17, [f32(0, 0)], {}, "zeros"),
    ("Softmax", 17, [f32(-INF, -INF)], {}, "finite"),
]


@pytest.mark.parametrize(("op_type", "opset", "inputs", "attributes", "reason"), DECLINED)
def test_declined(op_type, opset, inputs, attributes, reason):
    with pytest.raises(Declined, match=reason):
        find(op_type, opset).run(inputs, attributes)


def test_outputs_that_a_kernel_lacks_are_declined():
    with pytest.raises(Declined, match="2 outputs"):
        find("Dropout", 10).run([f32(1)], {}, outputs=2)


@pytest.mark.parametrize(
    "op_type",
    """Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    QuantizeLinear DequantizeLinear DynamicQuantizeLinear DequantizePacked Unheard""".split(),
)
def test_no_kernel_in_any_opset(op_type):
    assert not any(find(op_type, opset) for opset in range(NEWEST_OPSET + 1))


def test_kernels_exist_only_in_their_own_opsets():
    def opsets(op_type):
        return [opset for opset in range(99) if find(op_type, opset)]

    assert opsets("Add") == list(range(7, NEWEST_OPSET + 1))
    assert opsets("Range") == list(range(11, NEWEST_OPSET + 1))
    assert opsets("Scatter") == [9, 10]


STRAY_INPUTS = [None, i64(), i64(-7, 3), f32(NAN), np.array(2), np.array([b"a"], object), f32([[]])]
STRAY_ATTRIBUTES = [0, -3, 0.5, "text", [], [-1, 0], f32(1, 2)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("op_type", [name for name in OPERATORS if versions(name)])
def test_malformed_nodes_raise_only_declined(op_type):
    choose = random.Random(op_type).choice
    for seed in range(60):
        opset = choose(versions(op_type))
        node = sample(op_type, opset, choose(element_types(op_type, opset)), seed, edges=True)
        if node.attributes and seed % 2:
            node.attributes[choose(list(node.attributes))] = choose(STRAY_ATTRIBUTES)
        else:
            node.inputs[choose(range(len(node.inputs)))] = choose(STRAY_INPUTS)
        kernel = find(op_type, opset)
        try:
            kernel.estimate(node.inputs, node.attributes)
            results = kernel.run(node.inputs, node.attributes, node.outputs)
        except Declined as reason:
            assert "\n" not in str(reason)
        else:
            assert [type(result) for result in results] == [np.ndarray] * node.outputs
