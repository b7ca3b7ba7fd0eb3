"""Export a PyTorch model to ONNX, and simplify it on the way."""

from __future__ import annotations

import importlib.util
import os
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path
from typing import IO, Any

from fastfx.errors import FastfxError, MissingExtraError, require
from fastfx.files import temporary_folder
from fastfx.onnx.api import simplify_file
from fastfx.onnx.options import OnnxOptions
from fastfx.onnx.report import Report

#: PyTorch's own optimizer stores constants of up to 512 * 512 elements, of up to 8 bytes each.
SIZE_LIMIT = 512 * 512 * 8

_OWN_OPTIONS = (
    "check",
    "exact",
    "rules",
    "skip_rules",
    *(field.name for field in fields(OnnxOptions)),
)


def export(
    model: Any,
    args: Any,
    f: str | os.PathLike[str] | IO[bytes],
    do_constant_folding: bool = True,
    **options: Any,
) -> Report | None:
    """Run `torch.onnx.export`, with fastfx in place of its constant folding and its optimizer.

    Both of PyTorch's exporters also merge nodes as they fold, such as a batch norm into its
    convolution, so this runs `simplify_file`. Its options go to it, and all others to PyTorch.
    `f` is a path or a binary file. Returns the report, or None without `do_constant_folding`.
    """
    torch = require("torch")
    require("onnx")
    if options.get("dynamo", True) and importlib.util.find_spec("onnxscript") is None:
        raise MissingExtraError(
            "PyTorch's default ONNX exporter needs onnxscript, which is not installed: run "
            "`pip install onnxscript`, or pass dynamo=False for the older exporter",
            name="onnxscript",
        )
    if not isinstance(f, str | os.PathLike) and not hasattr(f, "write"):
        raise TypeError(f"f must be a path or a binary file, not {type(f).__name__}")
    own = {name: options.pop(name) for name in _OWN_OPTIONS if name in options}
    options = {"optimize": False, **options, "do_constant_folding": False}
    if not do_constant_folding:
        if own:
            raise TypeError(f"{next(iter(own))} has no meaning without do_constant_folding")
        torch.onnx.export(model, args, f, **options)
        return None

    # The older exporter stores the transpose of a tied weight, however large that is.
    copies_tied = not options.get("dynamo", True) and isinstance(model, torch.nn.Module)
    own.setdefault("size_limit", max(SIZE_LIMIT, _largest_tied(model) if copies_tied else 0))
    # Beside the output, because the system's temporary folder may have no room for the weights.
    with temporary_folder(Path(f).parent if isinstance(f, str | os.PathLike) else None) as folder:
        unfolded = folder / "unfolded.onnx"
        if isinstance(f, str | os.PathLike):
            torch.onnx.export(model, args, str(unfolded), **options)
            return simplify_file(unfolded, f, **own)
        torch.onnx.export(model, args, str(unfolded), **{**options, "external_data": False})
        report = simplify_file(unfolded, unfolded, **own)
        if len(report.files) > 1:
            raise FastfxError("a model over 2 GB needs external data, so f must be a path")
        f.write(unfolded.read_bytes())
        return replace(report, files=())


def _largest_tied(module: Any) -> int:
    """Return the bytes of the largest parameter that a module has under several names."""
    uses = Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))
    return max((weight.nbytes for weight, count in uses.items() if count > 1), default=0)
