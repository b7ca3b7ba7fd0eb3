"""Simplify a model with its report, and check the result against onnxruntime."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from fastfx.onnx import simplify_file
from tests.onnx.helpers import run


def simplified(model, **options):
    """Return the result and the report."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        report = simplify_file(path, path, **options)
        return onnx.load(path), report


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def checked(model, *all_feeds, tolerance=1e-5, **options):
    """Like `simplified`, and assert that the result is valid and agrees for each feeds."""
    result, report = simplified(model, **options)
    onnx.checker.check_model(result, full_check=True)
    assert result.graph.output == model.graph.output
    for feeds in all_feeds:
        for got, want in zip(run(result, **feeds), run(model, **feeds), strict=True):
            limit = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=limit, strict=True)
    return result, report


def kinds(body):
    """Return the operators of a model's main graph, or of a graph or function, in order."""
    return [node.op_type for node in getattr(body, "graph", body).node]


def reasons(report):
    return [entry["reason"] for entry in report.declined]
