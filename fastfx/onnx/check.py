"""Compare the outputs of two ONNX files under onnxruntime, on generated inputs."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fastfx.errors import FastfxError
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.shapes import InputShapes

# Sizes to try for the dimensions that the model leaves open, in turn until the model takes one.
_OPEN_SIZES = (2, 1, 32)
# A difference passes if it is within this many roundings of the output's largest value.
_ROUNDINGS = {"float16": 8, "float32": 1024, "float64": 1024}
_DTYPES = {"float": "float32", "double": "float64", "string": "str"}


def import_runtime() -> ModuleType:
    """Import onnxruntime, or say how to install it."""
    try:
        return importlib.import_module("onnxruntime")
    except ModuleNotFoundError:
        raise FastfxError("checking needs onnxruntime: run pip install onnxruntime") from None


def compare(original: Path, folded: Path, shapes: InputShapes) -> float:
    """Return the largest absolute difference in any output, or raise if it is too large."""
    try:
        feeds, expected = _first_run(_session(original), shapes)
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        problem = f"onnxruntime cannot run the original on generated inputs: {_line(error)}"
        raise FastfxError(f"check failed: {problem}") from None
    try:
        session = _session(folded)
        results = session.run(None, feeds)
    except Exception as error:
        problem = f"onnxruntime cannot run the folded model: {_line(error)}"
        raise FastfxError(f"check failed: {problem}") from None
    names = [output.name for output in session.get_outputs()]
    outputs = zip(names, results, expected, strict=True)
    return max((found for output in outputs for found in _differences(*output)), default=0.0)


def _session(path: Path) -> Any:
    runtime = import_runtime()
    runtime.set_seed(0)  # So that random operators draw the same in both models.
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # Otherwise a product with a weight that has become constant is summed in another order.
    options.add_session_config_entry("session.disable_prepacking", "1")
    return runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def _first_run(session: Any, shapes: InputShapes) -> tuple[dict[str, Array], list[Any]]:
    errors = []
    for open_size in _OPEN_SIZES:
        feeds = _feeds(session.get_inputs(), shapes, open_size)
        try:
            return feeds, session.run(None, feeds)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _feeds(inputs: list[Any], shapes: InputShapes, open_size: int) -> dict[str, Array]:
    """Make floats in [0, 1), and integers of 0 and 1, which suit indices and masks alike."""
    given: dict[str, list[Any]] = {}
    named: dict[str, int] = {}
    for value in inputs:
        fixed = shapes.get(value.name, [None] * len(value.shape))
        given[value.name] = list(value.shape or [None] * len(fixed))
        for axis, (dim, size) in enumerate(zip(given[value.name], fixed, strict=False)):
            if size is not None and size >= 0:
                given[value.name][axis] = size
                if isinstance(dim, str):
                    named[dim] = size
    random = np.random.default_rng(0)
    feeds = {}
    for value in inputs:
        if not value.type.startswith("tensor("):
            raise FastfxError(f"input {value.name!r} is a {value.type}")
        name = value.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype(_DTYPES.get(name, name))
        shape = [d if isinstance(d, int) else named.get(d, open_size) for d in given[value.name]]
        values = random.random(shape) if dtype.kind == "f" else random.integers(2, size=shape)
        feeds[value.name] = np.asarray(values).astype(dtype)
    return feeds


def _differences(name: str, got: Any, want: Any) -> Iterator[float]:
    """Yield the largest difference of each tensor in an output, which may be a list or a map."""
    if isinstance(want, dict):
        got, want = ([*side.keys(), *side.values()] for side in (got, want))
    if isinstance(want, list) and len(got) == len(want):
        for pair in zip(got, want, strict=True):
            yield from _differences(name, *pair)
        return
    got, want = np.asarray(got), np.asarray(want)
    failure = f"check failed: output {name!r}"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise FastfxError(f"{failure} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
    if want.dtype.kind != "f":
        if not np.array_equal(got, want):
            raise FastfxError(f"{failure} differs in {np.sum(got != want):,} elements")
        return
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        raise FastfxError(f"{failure} differs in its infinities or NaNs")
    difference = float(np.abs(got[finite].astype(float) - want[finite]).max(initial=0))
    rounding = float(np.finfo(want.dtype).eps) * float(np.abs(want[finite]).max(initial=0))
    if not difference <= _ROUNDINGS[want.dtype.name] * rounding:
        raise FastfxError(f"{failure} differs by up to {difference:.3g}")
    yield difference


def _line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
