"""Save a model: choose the file for its external data, lay it out, and write both."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from fastfx.errors import FastfxError
from fastfx.onnx.io.external import DataFiles, DataLayout
from fastfx.onnx.io.loading import load_file
from fastfx.onnx.io.writer import Encoding
from fastfx.onnx.model.model import Model
from fastfx.onnx.proto.pieces import Piece, write
from fastfx.onnx.proto.wire import total_size

#: The largest message that protobuf parses.
MAX_FILE_BYTES = (1 << 31) - 1


def replaces_input(source: Path, target: Path) -> bool:
    """Tell whether writing `target` replaces the model in `source`, or the link to it."""
    return _entry(target) in (_entry(source), source.resolve())


def data_path(source: Path, target: Path, inputs: DataFiles) -> Path:
    """Choose the file for the output's data: a new one, or one of the model that it replaces.

    Any other file of that name may hold the weights of a model that was renamed. The input's own
    data is never replaced: a copy of the input may read it, and with a new name for the data, the
    one rename of the model changes everything at once.
    """
    if _entry(target) in inputs.paths:
        raise FastfxError(f"the output {target} would overwrite this model's external data")
    paths = (target.with_name(f"{target.name}{f'.{n}' if n else ''}.data") for n in count())
    replaceable = None
    for path in paths:
        if not (path.exists() or path.is_symlink()):
            break
        if replaceable is None:
            replaceable = set() if replaces_input(source, target) else _data_files_of(target)
        if _entry(path) in replaceable - inputs.paths:
            break
    return path


def _entry(path: Path) -> Path:
    """Return the directory entry that a path names, without following it if it is a link."""
    return path.parent.resolve() / path.name


def _data_files_of(path: Path) -> set[Path]:
    """Return the data files of a model that will be gone once its name is replaced."""
    found = DataFiles(path)
    with suppress(FastfxError, OSError):
        if path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1:
            with path.open("rb") as file:
                load_file(file, found)
    return found.paths


class ModelFiles:
    """The contents of a model's file and of its data file, which is empty if it needs none."""

    def __init__(self, model: Model, data_name: str) -> None:
        for everything in (False, True):
            layout = DataLayout(data_name, everything)
            self.encoding = Encoding(model, layout)
            self.data: list[Piece] = layout.pieces
            if (size := total_size(self.encoding.pieces)) <= MAX_FILE_BYTES:
                self.size = size + layout.size
                return
        raise FastfxError("the folded model exceeds protobuf's 2 GB even without its weights")

    def write(
        self,
        file: BinaryIO,
        open_data: Callable[[], BinaryIO],
        progress: Callable[[str, int, int], object] | None = None,
    ) -> None:
        """Write and flush the files. `open_data` is called only if there is external data."""
        done = 0

        def written(size: int) -> None:
            nonlocal done
            done += size
            if progress is not None:
                progress("writing", done, self.size)

        write(self.encoding.pieces, file, written)
        file.flush()
        if self.data:
            data_file = open_data()
            write(self.data, data_file, written)
            data_file.flush()
