"""Export a PyTorch model to ONNX, and fold it on the way."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import IO, Any

from fastfx.errors import FastfxError, require
from fastfx.onnx.api import fold_file
from fastfx.onnx.report import Report


def export(
    model: Any,
    args: Any,
    f: str | os.PathLike[str] | IO[bytes],
    do_constant_folding: bool = True,
    **options: Any,
) -> Report | None:
    """Run `torch.onnx.export` with these `options`, and let fastfx do the constant folding.

    PyTorch's own folding and optimizer are off, unless you pass `optimize=True`. `f` is a path or
    a binary file. Returns the fold's report, or None without `do_constant_folding`.
    """
    torch = require("torch")
    require("onnx")
    is_path = isinstance(f, str | os.PathLike)
    if not is_path and not hasattr(f, "write"):
        raise TypeError(f"f must be a path or a binary file, not {type(f).__name__}")
    options = {"optimize": False, **options, "do_constant_folding": False}
    if not do_constant_folding:
        torch.onnx.export(model, args, f, **options)
        return None

    # Beside the output, because the system's temporary folder may have no room for the weights.
    parent = Path(f).parent if isinstance(f, str | os.PathLike) else None
    with tempfile.TemporaryDirectory(prefix=".fastfx-", dir=parent) as folder:
        unfolded = Path(folder, "unfolded.onnx")
        if isinstance(f, str | os.PathLike):
            torch.onnx.export(model, args, str(unfolded), **options)
            return fold_file(unfolded, f)
        torch.onnx.export(model, args, str(unfolded), **{**options, "external_data": False})
        report = fold_file(unfolded, unfolded)
        if len(report.files) > 1:
            raise FastfxError("a model over 2 GB needs external data, so f must be a path")
        f.write(unfolded.read_bytes())
        return report
