"""Run one node through its kernel and through onnxruntime."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from fastfx.onnx.kernels import dtypes, find

onnxruntime.set_default_logger_severity(4)
_OPTIONS = onnxruntime.SessionOptions()
_OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
_OPTIONS.intra_op_num_threads = 1
_OPTIONS.log_severity_level = 4

# How onnxruntime words the valid nodes that it cannot run.
_GAPS = ("is not supported", "not defined for empty set", "type mismatch", "official support for")


def session(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), _OPTIONS, enable_fallback=False)


def run_kernel(node):
    """Evaluate a sample on read-only inputs, and check the kernel's estimate against the result."""
    kernel = find(node.op_type, node.opset)
    for x in node.inputs:
        if x is not None:
            x.flags.writeable = False
    size, _ = kernel.estimate(node.inputs, node.attributes)
    results = kernel.run(node.inputs, node.attributes, node.outputs)
    if kernel.size is not None:
        assert size == results[0].nbytes, node
    return results


def run_onnxruntime(node):
    """Return onnxruntime's results for a sample, or None if it has no kernel for those types."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(node.inputs)]
    feeds = {name: x for name, x in zip(names, node.inputs, strict=True) if name}
    outputs = [f"y{i}" for i in range(node.outputs)]
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in node.attributes.items()
    }
    graph = helper.make_graph(
        [helper.make_node(node.op_type, names, outputs, **attributes)],
        "sample",
        [
            helper.make_tensor_value_info(n, dtypes.to_onnx(x.dtype), x.shape)
            for n, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", node.opset)]
    try:
        results = session(helper.make_model(graph, opset_imports=opsets, ir_version=10)).run(
            None, {name: _strings(bytes.decode, x) for name, x in feeds.items()}
        )
    except errors.NotImplemented:
        return None
    except (errors.Fail, errors.RuntimeException) as error:
        if any(gap in str(error) for gap in _GAPS):
            return None
        raise
    return [_strings(str.encode, y) for y in results]


def _strings(convert, x):
    if x.dtype != object:
        return x
    return np.array([convert(text) for text in x.flat], object).reshape(x.shape)


def identical(a, b):
    """Compare types, shapes and bits. One NaN is as good as another."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if a.dtype.kind not in "fV":
        return np.array_equal(a, b)
    return bool(((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)).all())


def close(a, b, inputs=()):
    """Allow for a runtime's own rounding, of the result and of terms as large as the inputs."""
    if a.dtype.kind != "f" or (a.dtype, a.shape) != (b.dtype, b.shape):
        return identical(a, b)
    tolerance = 4e-3 if a.itemsize == 2 else 2e-5
    terms = [abs(x[np.isfinite(x)]) for x in inputs if x is not None and x.dtype.kind == "f"]
    scale = max([1.0, *(float(x.max(initial=0)) for x in terms)])
    return np.allclose(a.astype("f8"), b.astype("f8"), tolerance, tolerance * scale, True)
