"""The inputs and attributes of the standard operators, in each opset.

They are read from `signatures.txt`, because importing `onnx` takes longer than simplifying most
models. `python -m tests.onnx.rules.test_signatures` writes that file from `onnx.defs`.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fastfx.onnx import kernels

TABLE = Path(__file__).with_name("signatures.txt")


class Signature(NamedTuple):
    """One version of an operator.

    Attributes:
        inputs: The type of each input, by name: a type variable like "T", or a NumPy dtype's name.
        required: How many inputs a node must have.
        variadic: The last input may be repeated.
        attributes: The default of each attribute, or None.
        floats: The attributes that hold floats.
        outputs: How many outputs a node must have.
    """

    inputs: dict[str, str]
    required: int
    variadic: bool
    attributes: dict[str, Any]
    floats: list[str]
    outputs: int


@cache
def _versions() -> dict[str, list[tuple[int, str]]]:
    versions: dict[str, list[tuple[int, str]]] = {}
    for line in TABLE.read_text().splitlines():
        op_type, since, fields = line.split(" ", 2)
        versions.setdefault(op_type, []).append((int(since), fields))
    return versions


def is_standard(op_type: str) -> bool:
    """Tell whether any opset has an operator."""
    return op_type in _versions()


def standard_operators() -> list[str]:
    """Return the names of the operators that any opset has."""
    return list(_versions())


@cache
def signature(op_type: str, opset: int | None) -> Signature | None:
    """Return an operator's signature, or None if the opset lacks it or is itself unknown."""
    if opset is None or not kernels.OLDEST_OPSET <= opset <= kernels.NEWEST_OPSET:
        return None
    earlier = [fields for since, fields in _versions().get(op_type, ()) if since <= opset]
    fields = json.loads(earlier[-1]) if earlier else None
    return fields and Signature(*fields)
