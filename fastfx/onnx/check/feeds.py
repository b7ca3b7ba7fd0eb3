"""The inputs on which a model is checked: the user's, or generated ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastfx.errors import FastfxError
from fastfx.onnx.kernels import dtypes
from fastfx.onnx.model.model import Model, Port
from fastfx.onnx.model.value_types import TensorType

Feeds = dict[str, Any]

# The sizes to try for open dimensions. Convolutional models may need the larger ones.
_OPEN_SIZES = (2, 1, 32, 224)
# How many of the open dimensions are tried as the sum of two others.
_SUMS_TRIED = 16
# More elements than this in one input are not made up.
_LARGEST_GUESS = 1 << 24


def given_feeds(model: Model, arrays: Mapping[str, Any]) -> Feeds:
    """Pick the model's inputs out of `arrays`. Floats and integers get the input's own width."""
    feeds = {}
    for port in model.main.inputs.values():
        if port.info and port.label in arrays:
            feeds[port.label] = _converted(arrays[port.label], port)
        elif port.info and port.default is None:
            given = ", ".join(map(str, arrays)) or "nothing"
            raise FastfxError(f"the check needs an array for input {port.label!r}, and got {given}")
    return feeds


def _converted(value: Any, port: Port) -> Any:
    declared = TensorType.read(port.info or b"")
    dtype = declared and dtypes.to_numpy(declared.element_type)
    if dtype is None:
        return value
    array = np.asarray(value)
    return (
        array.astype(dtype, copy=False) if np.can_cast(array.dtype, dtype, "same_kind") else array
    )


def generated_feeds(model: Model) -> Iterator[Feeds]:
    """Yield inputs of one size after another, for the caller to try until the model takes one.

    Floats are in [0, 1), and integers are 0 or 1, which suit indices and masks alike.
    """
    ports = [port for port in model.main.inputs.values() if port.info and port.default is None]
    types = {port.label: _tensor_type(port) for port in ports}
    # A dimension without a name stands alone.
    dims = [
        [f"{position}.{axis}" if dim is None else dim for axis, dim in enumerate(t.dims or ())]
        for position, t in enumerate(types.values())
    ]
    for shapes in _candidate_shapes(dims):
        random = np.random.default_rng(0)
        yield {
            name: _random_array(random, declared.element_type, shape)
            for (name, declared), shape in zip(types.items(), shapes, strict=True)
        }


def _candidate_shapes(inputs: list[list[int | str]]) -> Iterator[list[list[int]]]:
    """Yield shapes in which all open dimensions are equal, or one is twice the others.

    The latter suits a decoder, whose mask is as long as its cache and its new tokens together.
    """
    names = list(dict.fromkeys(dim for dims in inputs for dim in dims if isinstance(dim, str)))
    first, *others = _OPEN_SIZES
    trials = [(first, name) for name in (None, *names[:_SUMS_TRIED])]
    trials += [(size, None) for size in others if names]
    for attempt, (size, doubled) in enumerate(trials):
        shapes = [[2 * size if d == doubled else _size(d, size) for d in dims] for dims in inputs]
        if attempt == 0 or max(map(math.prod, shapes)) <= _LARGEST_GUESS:
            yield shapes


def _tensor_type(port: Port) -> TensorType:
    declared = TensorType.read(port.info or b"")
    if declared is None or dtypes.to_numpy(declared.element_type) is None:
        advice = "give it with --check-inputs, or check={...} in Python"
        raise FastfxError(f"the check cannot make up a value for input {port.label!r}: {advice}")
    return declared


def _size(dim: int | str, open_size: int) -> int:
    """Choose a dimension's size. Exporters may name one by a sum, as in "past + 1"."""
    if isinstance(dim, int):
        return dim
    return sum(int(term) if term.strip().isdecimal() else open_size for term in dim.split("+"))


def _random_array(random: np.random.Generator, element_type: int, shape: list[int]) -> Any:
    dtype = dtypes.to_numpy(element_type)
    assert dtype is not None
    values = random.random(shape) if dtype.kind == "f" else random.integers(2, size=shape)
    return np.asarray(values).astype(str if dtype.hasobject else dtype)
