"""Every version of every kernel, in every element type, against onnxruntime on seeded nodes."""

# ruff: noqa: SIM905

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from fastfx.onnx.kernels import Declined
from tests.onnx.helpers import needs_recent_runtime
from tests.onnx.kernels.oracle import close, identical, run_kernel, run_onnxruntime
from tests.onnx.kernels.samples import OPERATORS, element_types, sample, versions

NODES_PER_VERSION = 48


# No standard fixes these operators' floating-point results to the bit. All others must be equal.
TRANSCENDENTAL = """Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Expm1 GeGLU Gelu
    HardSigmoid HardSwish Log Log1p LogSoftmax Mish PRelu Pow Selu Shrink Sigmoid Sin Sinh Softmax
    Softplus Softsign SwiGLU Swish Tan Tanh""".split()
ACCUMULATING = """AveragePool BatchNormalization Conv Det Einsum Gemm GlobalAveragePool
    InstanceNormalization LayerNormalization LogCumSumExp LpNormalization MatMul
    NegativeLogLikelihoodLoss RMSNormalization ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMean ReduceProd ReduceSum ReduceSumSquare Resize SoftmaxCrossEntropyLoss""".split()


def evaluated(op_type, opset, dtypes, count):
    """Yield random nodes, every other one with extreme values, and the kernel's results."""
    for dtype in dtypes:
        for seed in range(max(count // len(dtypes), 4)):
            node = sample(op_type, opset, dtype, seed, edges=seed % 2)
            try:
                yield node, run_kernel(node)
            except Declined:
                continue


def agree(node, ours, theirs):
    if node.op_type in TRANSCENDENTAL:
        return close(ours, theirs)
    if node.op_type in ACCUMULATING:
        return close(ours, theirs, node.inputs)
    return identical(ours, theirs)


def has_runtime_kernel(op_type, opset):
    """Tell whether onnxruntime runs a plain node of an operator in any element type."""
    dtypes = [dtype for dtype in element_types(op_type, opset) if dtype != ml_dtypes.bfloat16]
    return any(run_onnxruntime(sample(op_type, opset, dtype, 0, False)) for dtype in dtypes)


@needs_recent_runtime
@pytest.mark.parametrize(
    ("op_type", "opset"), [(name, opset) for name in OPERATORS for opset in versions(name)]
)
def test_kernel_agrees_with_onnxruntime(op_type, opset):
    dtypes = [dtype for dtype in element_types(op_type, opset) if dtype != ml_dtypes.bfloat16]
    nodes = list(evaluated(op_type, opset, dtypes, NODES_PER_VERSION))
    assert len(nodes) >= NODES_PER_VERSION // 6, "the kernel declines nearly everything"
    compared = 0
    for node, results in nodes:
        expected = run_onnxruntime(node)
        if expected is not None:
            compared += 1
            for ours, theirs in zip(results, expected, strict=True):
                assert agree(node, ours, theirs), (node, ours, theirs)
    if not compared and not has_runtime_kernel(op_type, opset):
        pytest.skip("onnxruntime lacks this version")
    assert compared >= NODES_PER_VERSION // 12, "the kernel declines what onnxruntime runs"


def widened(x):
    is_bfloat16 = isinstance(x, np.ndarray) and x.dtype == ml_dtypes.bfloat16
    return x.astype(np.float32) if is_bfloat16 else x


def takes_bfloat16(op_type):
    opsets = versions(op_type)
    return opsets and ml_dtypes.bfloat16 in element_types(op_type, opsets[-1])


# These round at every step, refuse 16-bit types, or name a type of their own.
NOT_FLOAT32_ROUNDED = {"BitCast", "ScatterElements", "ScatterND", "EyeLike"}
NOT_FLOAT32_ROUNDED |= {"Softmax", "LogSoftmax", "SoftmaxCrossEntropyLoss"}


BFLOAT16_OPERATORS = sorted(set(filter(takes_bfloat16, OPERATORS)) - NOT_FLOAT32_ROUNDED)


@pytest.mark.parametrize("op_type", BFLOAT16_OPERATORS)
def test_bfloat16_is_float32_rounded(op_type):
    """onnxruntime has almost no bfloat16 kernels, so the float32 ones, tested above, stand in."""
    nodes = list(evaluated(op_type, versions(op_type)[-1], [np.dtype(ml_dtypes.bfloat16)], 24))
    assert nodes
    for node, results in nodes:
        attributes = {name: widened(value) for name, value in node.attributes.items()}
        inputs = [widened(x) for x in node.inputs]
        expected = run_kernel(dataclasses.replace(node, inputs=inputs, attributes=attributes))
        for ours, wide in zip(results, expected, strict=True):
            assert ours.dtype == wide.dtype or wide.dtype == np.float32
            with np.errstate(all="ignore"):
                narrow = wide.astype(ours.dtype)
            if op_type in TRANSCENDENTAL + ACCUMULATING:  # rounding twice can cost a last bit
                np.testing.assert_allclose(widened(ours), widened(narrow), rtol=2**-7)
            else:
                assert identical(ours, narrow), (node, ours, wide)
            assert ours.dtype != np.float32 or "Cast" in op_type or op_type == "ConstantOfShape"


def as_in_a_file(x):
    """Return equal values, unaligned and in Fortran order, like a transposed mapped weight."""
    if x is None or x.dtype == object:
        return x
    return np.frombuffer(b"\0" + x.T.tobytes(), x.dtype, offset=1).reshape(x.T.shape).T


@pytest.mark.parametrize("op_type", [name for name in OPERATORS if versions(name)])
def test_memory_layout_does_not_matter(op_type):
    opset = versions(op_type)[-1]
    nodes = list(evaluated(op_type, opset, element_types(op_type, opset), 12))
    assert nodes, "the kernel declines everything"
    for node, expected in nodes:
        results = run_kernel(dataclasses.replace(node, inputs=[*map(as_in_a_file, node.inputs)]))
        for ours, plain in zip(results, expected, strict=True):
            assert agree(node, ours, plain), (node, ours, plain)
