"""Comparing the outputs of two programs."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from fastfx.errors import FastfxError
from fastfx.torch.dialect.comparing import rounding_difference


def compare(
    original: ExportedProgram, folded: ExportedProgram, arrays: Mapping[str, Any] | None
) -> float:
    """Return the largest absolute difference in any output, or raise if it is too large.

    The inputs are `arrays`, by name, and for the rest the examples that the original was made with.
    """
    inputs = _inputs(original, arrays or {})
    expected, results = _run(original, inputs, "original"), _run(folded, inputs, "folded program")
    outputs = enumerate(zip(results, expected, strict=True))
    differences = (rounding_difference(f"check failed: output {i}", *pair) for i, pair in outputs)
    return max(differences, default=0.0)


def _inputs(program: ExportedProgram, arrays: Mapping[str, Any]) -> Any:
    names = [str(name) for name in program.graph_signature.user_inputs]
    if unknown := sorted(arrays.keys() - names):
        raise FastfxError(f"the program has no input {unknown[0]!r}, only {', '.join(names)}")
    if program.example_inputs:
        args, kwargs = program.example_inputs
        order = program.call_spec.in_spec.child(1).context
        examples = pytree.tree_leaves((args, {name: kwargs[name] for name in order}))
    elif missing := [name for name in names if name not in arrays]:
        raise FastfxError(f"the file has no example inputs: give {missing[0]!r} by --check-inputs")
    else:
        examples = [None] * len(names)
    leaves = [
        _in_place_of(example, name, arrays[name]) if name in arrays else example
        for name, example in zip(names, examples, strict=True)
    ]
    return pytree.tree_unflatten(leaves, program.call_spec.in_spec)


def _in_place_of(example: Any, name: str, array: Any) -> Any:
    """Return an array as the input that an example stands for: a tensor, or a Python value."""
    try:
        if isinstance(example, int | float | str):
            return np.asarray(array).item()
        return torch.as_tensor(array, device=getattr(example, "device", None))
    except (TypeError, ValueError) as error:
        cause = str(error).partition(". ")[0]
        raise FastfxError(f"the array for {name!r} cannot be that input: {cause}") from None


def _run(program: ExportedProgram, inputs: Any, label: str) -> list[Any]:
    args, kwargs = copy.deepcopy(inputs)
    try:
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(0)
            return pytree.tree_leaves(program.module()(*args, **kwargs))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise FastfxError(
            f"check failed: the {label} raised {type(error).__name__}: {cause}"
        ) from error
