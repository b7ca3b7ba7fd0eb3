"""Models written in ONNX's text syntax, and a fold that is checked against onnxruntime."""

import os
from collections import Counter

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from fastfx.onnx import fold, fold_file

CHECKER_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
RUNTIME_ERRORS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)

needs_recent_runtime = pytest.mark.skipif(
    tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32),
    reason="onnxruntime 1.23, the last for Python 3.10, crashes or errs on some of these nodes",
)


def seeds(count):
    """FASTFX_TEST_SCALE=100 makes a run a hundred times as long."""
    return range(count * int(os.environ.get("FASTFX_TEST_SCALE", "1")))


def parse(text, opset=18, ir_version=9, domains=(), **weights):
    """Parse a main graph and any functions. Keywords become initializers."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def ramp(*shape, dtype="float32"):
    return (np.arange(np.prod(shape)) % 251).astype(dtype).reshape(shape)


def bodies(body):
    """Yield a graph or function, and all its subgraphs."""
    yield body
    for node in body.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from bodies(attribute.g)


def operators(model):
    """Count the nodes of each type, at any depth."""
    roots = (model.graph, *model.functions)
    return Counter(node.op_type for root in roots for body in bodies(root) for node in body.node)


def session(model):
    """Load a model or a file with onnxruntime's own optimizations off."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options)


def run(model, **feeds):
    return session(model).run(None, feeds)


def assert_same(got, want):
    assert len(got) == len(want)
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def checked_fold(model, *all_feeds, **options):
    """Fold a model, and assert that the result is valid and gives the same for each feeds."""
    before = model.SerializeToString()
    folded = fold(model, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(folded, full_check=True)
    if not options.keys() & {"dims", "input_shapes"}:
        assert folded.graph.output == model.graph.output
    for feeds in all_feeds or [{}]:
        assert_same(run(folded, **feeds), run(model, **feeds))
    return folded


def report_of(model, folder):
    """Fold a model from file to file, and return the report."""
    onnx.save(model, folder / "model.onnx")
    return fold_file(folder / "model.onnx", folder / "out.onnx")


def transposed_weight(rows=64, columns=48):
    """A model with one weight to transpose and one to keep, and feeds for it."""
    model = parse(
        f"""g (float[N, {columns}] x) => (float[N, {rows}] y) {{
            t = Transpose(w)
            product = MatMul(x, t)
            scaled = MatMul(product, square)
            y = Add(scaled, bias)
        }}""",
        w=ramp(rows, columns) % 3,
        square=ramp(rows, rows) % 2,
        bias=ramp(rows),
    )
    return model, {"x": ramp(2, columns) % 2}
