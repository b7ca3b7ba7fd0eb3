"""Fold an ONNX file, or a model in memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from fastfx.errors import FastfxError, require
from fastfx.files import Outputs
from fastfx.onnx.external import DataFiles, DataLayout
from fastfx.onnx.folding import Folder, Progress
from fastfx.onnx.inference import onnx_folder
from fastfx.onnx.loading import load_bytes, load_file
from fastfx.onnx.model import Model
from fastfx.onnx.pieces import Piece, join, write
from fastfx.onnx.report import Report
from fastfx.onnx.shapes import InputShapes, fix_input_shapes
from fastfx.onnx.weights import Store
from fastfx.onnx.wire import total_size
from fastfx.onnx.writer import Encoding

if TYPE_CHECKING:
    import onnx

#: The largest message that protobuf parses.
MAX_FILE_BYTES = (1 << 31) - 1


def fold(model: onnx.ModelProto, *, input_shapes: InputShapes | None = None) -> onnx.ModelProto:
    """Return a folded copy of a model. See `fold_file` for `input_shapes`.

    Tensors whose external data is not loaded keep their references, and are not folded.
    """
    model_type = require("onnx").ModelProto
    if not isinstance(model, model_type):
        raise TypeError(f"fold takes an onnx.ModelProto, not {type(model).__name__}: see fold_file")
    from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

    try:
        loaded = load_bytes(model.SerializeToString())
    except EncodeError:
        advice = "save it with external data, and use fold_file"
        raise FastfxError(f"a model over 2 GB cannot be folded in memory: {advice}") from None
    fix_input_shapes(loaded, input_shapes or {})
    Folder(loaded, Store(None, external=False), None).run()
    return model_type.FromString(join(Encoding(loaded, None).pieces))


def fold_file(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    *,
    input_shapes: InputShapes | None = None,
    check: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Fold the model in `src` into `dst`, which appears whole or not at all, and may be `src`.

    If the model has external data, or outgrows 2 GB, its weights go to `<dst>.data`, or to a
    numbered name if the input may need that one.

    Args:
        input_shapes: Sizes to fix, by input name. None leaves a dimension as it is.
        check: Run both models under onnxruntime first, and write nothing unless they agree.
        progress: Called with a stage's name, how much of it is done, and how much there is.

    Raises:
        FastfxError: The file is no usable model, or the check failed. The message says why.
    """
    onnx_folder()  # Say that it is missing now, not only for the models that come to need it.
    if check:
        from fastfx.onnx.check import compare, import_runtime

        import_runtime()
    source, target = Path(src), Path(dst)
    data_files = DataFiles(source)
    with Outputs() as outputs, source.open("rb") as file:
        out = outputs.create(target)
        with _about(source):
            model = load_file(file, data_files)
            fix_input_shapes(model, input_shapes or {})
            data_path = _data_path(source, target, data_files.paths)
        in_place = _replaces_input(source, target)
        read = {source.resolve(), *(path.resolve() for path in data_files.paths)}
        bytes_before = sum(path.stat().st_size for path in read)

        with closing(Store(target.parent, external=bool(data_files.paths))) as store:
            folder = Folder(model, store, progress)
            folder.run()
            encoding, layout = _encode(model, data_path.name)
            contents = {out: encoding.pieces}
            if layout.pieces:
                contents[outputs.create(data_path)] = layout.pieces
            bytes_after = _write(contents, progress)
        with _about(source):
            difference = compare(source, Path(out.name), input_shapes or {}) if check else None

    if in_place and data_files.paths:
        first, *others = sorted(data_files.locations)
        more = f" and {len(others):,} more" if others else ""
        folder.notes.append(f"the model no longer needs {first}{more}, left as it was")
    labels = sorted({*model.counts, *encoding.counts})
    return Report(
        operators={label: (model.counts[label], encoding.counts[label]) for label in labels},
        initializers=(model.initializers, encoding.initializers),
        initializer_bytes=(model.initializer_bytes, encoding.initializer_bytes),
        file_bytes=(bytes_before, bytes_after),
        files=(str(target), str(data_path))[: len(contents)],
        skipped=tuple(folder.skipped),
        notes=tuple(folder.notes),
        difference=difference,
    )


@contextmanager
def _about(path: Path) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except FastfxError as error:
        raise FastfxError(f"{path}: {error}") from None


def _replaces_input(source: Path, target: Path) -> bool:
    entry = target.parent.resolve() / target.name
    return entry in (source.parent.resolve() / source.name, source.resolve())


def _data_path(source: Path, target: Path, data_files: set[Path]) -> Path:
    """Choose where the output's data goes: never over a file that the input reads."""
    folder = target.parent.resolve()
    if folder / target.name in data_files:
        raise FastfxError(f"the output {target} would overwrite this model's external data")
    taken = {source.parent.resolve() / source.name, source.resolve(), *data_files}
    if _replaces_input(source, target):
        # A copy of the input may refer to any of these. And with a new name for the data, the one
        # rename of the model changes everything at once.
        taken.update(folder.iterdir())
    names = (f"{target.name}{f'.{n}' if n else ''}.data" for n in count())
    return target.with_name(next(name for name in names if folder / name not in taken))


def _encode(model: Model, data_name: str) -> tuple[Encoding, DataLayout]:
    for everything in (False, True):
        layout = DataLayout(data_name, everything)
        encoding = Encoding(model, layout)
        if total_size(encoding.pieces) <= MAX_FILE_BYTES:
            return encoding, layout
    raise FastfxError("the folded model exceeds protobuf's 2 GB even without its weights")


def _write(contents: dict[BinaryIO, list[Piece]], progress: Progress | None) -> int:
    """Write each file's pieces, and return the size of them all."""
    total, done = sum(map(total_size, contents.values())), 0

    def written(size: int) -> None:
        nonlocal done
        done += size
        if progress is not None:
            progress("writing", done, total)

    for file, pieces in contents.items():
        write(pieces, file, written)
        file.flush()
    return total
