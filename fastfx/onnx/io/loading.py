"""Load a model, or say in one line what is wrong with its file."""

from __future__ import annotations

from collections.abc import Collection
from typing import IO

from fastfx.errors import FastfxError
from fastfx.files import LFS_ADVICE, is_lfs_pointer
from fastfx.ir.node import Node
from fastfx.onnx.io.external import DataFiles
from fastfx.onnx.io.reader import read_model
from fastfx.onnx.model.model import Model
from fastfx.onnx.proto.wire import Malformed, Overrun, Source
from fastfx.passes import CycleError, sort_topologically

# What is often taken for an ONNX file, by how it starts.
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "compressed with gzip",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"ir_version": "in ONNX's text format, and only the binary one is read",
    b"{": "JSON text, and only ONNX's binary format is read",
    b"<": "a web page or other text, and only ONNX's binary format is read",
}
_IR_VERSION_TAG = b"\x08"  # Every writer puts this field first.
_NAMES_SHOWN = 8


def load_file(
    file: IO[bytes],
    data_files: DataFiles,
    keep: Collection[str] = (),
    constant_initializers: bool = False,
) -> Model:
    """Index the model in an open file, which must stay open until the model is written.

    See `read_model` for `keep` and `constant_initializers`.
    """
    if not file.seekable():
        raise FastfxError("it is a pipe or a device, and a model must be a regular file")
    start = file.read(64)
    if is_lfs_pointer(start):
        raise FastfxError(f"it {LFS_ADVICE}")
    try:
        model, in_order = read_model(Source(file), data_files.locate, keep, constant_initializers)
    except Malformed as error:
        raise FastfxError(_diagnosis(start, error)) from None
    return model if in_order else _sorted(model)


def load_bytes(
    data: bytes, keep: Collection[str] = (), constant_initializers: bool = False
) -> Model:
    """Index a serialized model. References to external data are kept, and never followed."""
    try:
        model, in_order = read_model(Source(data), None, keep, constant_initializers)
    except Malformed as error:
        raise FastfxError(f"the model is incomplete: {error}") from None
    return model if in_order else _sorted(model)


def _diagnosis(start: bytes, error: Malformed) -> str:
    if not start:
        return "not an ONNX model: the file is empty"
    for magic, kind in _LOOKALIKES.items():
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(magic):
            return f"not an ONNX model: it is {kind}"
    if not start.startswith(_IR_VERSION_TAG):
        return f"not an ONNX model: {error}"
    damage = "truncated" if isinstance(error, Overrun) else "corrupt"
    return f"the file is {damage}, or not an ONNX model: {error}"


def _sorted(model: Model) -> Model:
    # While sorting, a subgraph's end uses all its nodes: even the unused must precede its owner.
    outputs = {}
    for scope, nodes in model.members().items():
        outputs[scope] = scope.end.args
        if scope.parent is not None:
            scope.end.args += tuple(nodes)
    try:
        sort_topologically(model.graph)
    except CycleError as error:
        raise FastfxError(f"its nodes form a cycle: {_cycle(model, error.nodes)}") from None
    for scope, args in outputs.items():
        scope.end.args = args
    return model


def _cycle(model: Model, nodes: list[Node]) -> str:
    names = [repr(name) for name in dict.fromkeys(map(model.describe, nodes)) if name]
    if len(names) > _NAMES_SHOWN:
        names[_NAMES_SHOWN:] = [f"{len(names) - _NAMES_SHOWN:,} more"]
    return " needs ".join(names + names[:1])
