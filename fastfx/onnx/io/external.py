"""External data: finding the files that a model refers to, and laying out a new one."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import IO

from fastfx.errors import FastfxError
from fastfx.files import LFS_ADVICE, is_lfs_pointer
from fastfx.onnx.model.tensor import StoredTensor, external_reference
from fastfx.onnx.proto.pieces import Piece
from fastfx.onnx.proto.wire import SMALL, Message, Span, field

_KEY, _VALUE = 1, 2  # StringStringEntryProto
_ALIGNMENT = 64

# Bits per element, by TensorProto.DataType.
_BITS = {
    **dict.fromkeys((25, 26), 2),
    **dict.fromkeys((21, 22, 23), 4),
    **dict.fromkeys((2, 3, 9, 17, 18, 19, 20, 24), 8),
    **dict.fromkeys((4, 5, 10, 16), 16),
    **dict.fromkeys((1, 6, 12), 32),
    **dict.fromkeys((7, 11, 13, 14), 64),
    15: 128,
}


class DataFiles:
    """The files beside a model that hold its tensors.

    A model hub's cache links both the model and its data to blobs in another folder. So data may
    lie under the folder that the model is in, or under the one that the model's link leads to.
    """

    def __init__(self, model: Path) -> None:
        self._folders = (model.parent.resolve(), model.resolve().parent)
        self._files: dict[bytes, tuple[Callable[[], IO[bytes]], int]] = {}
        #: Each file that was found, by its name and by where its links lead.
        self.paths: set[Path] = set()

    @property
    def locations(self) -> list[str]:
        """The files that were found, as the model names them."""
        return [location.decode(errors="replace") for location in self._files]

    @property
    def size(self) -> int:
        """The bytes in the files that were found."""
        return sum(path.stat().st_size for path in {path.resolve() for path in self.paths})

    def most_private(self) -> Path | None:
        """Return the file that the fewest people may read."""
        return min(self.paths, key=lambda path: (path.stat().st_mode & 0o044, path), default=None)

    def locate(self, tensor: StoredTensor, entries: list[bytes]) -> Span:
        """Return the bytes that a tensor's `external_data` entries refer to."""
        keys = {entry.string(_KEY): entry.string(_VALUE) for entry in map(Message, entries)}
        location = keys.get(b"location", b"")
        if location not in self._files:
            path = self._find(location.decode(errors="replace"))
            # Opened for each read, because a model may have a file for each of its tensors.
            self._files[location] = (lambda: path.open("rb")), path.stat().st_size
        opener, available = self._files[location]

        about = f"tensor {tensor.name.decode(errors='replace')!r}"
        offset = _count(keys.get(b"offset") or b"0", about)
        needed = -(-math.prod(tensor.dims) * _BITS.get(tensor.element_type, 0) // 8)
        if keys.get(b"length"):
            length = _count(keys[b"length"], about)
        else:
            length = needed if tensor.element_type in _BITS else available - offset
        if length < max(needed, 0) or offset + length > available:
            raise FastfxError(
                f"external data file {location.decode(errors='replace')!r} is too short: {about} "
                f"needs {max(needed, length):,} bytes at offset {offset:,}, and has "
                f"{max(min(length, available - offset), 0):,}"
            )
        return Span(opener, offset, length)

    def _find(self, location: str) -> Path:
        # Windows paths know both separators, and models move between systems.
        relative = PureWindowsPath(location)
        if not relative.parts or "\0" in location:
            raise FastfxError(f"a tensor's external data has the invalid location {location!r}")
        if relative.anchor or os.path.normpath("/".join(relative.parts)).split(os.sep)[0] == "..":
            raise FastfxError(f"external data path {location!r} leaves the model's folder")
        candidates = [folder.joinpath(*relative.parts) for folder in self._folders]
        path = next((candidate for candidate in candidates if candidate.is_file()), None)
        if path is None:
            raise FastfxError(f"external data file {location!r} is missing from {self._folders[0]}")
        real = path.resolve()
        if not any(real.is_relative_to(folder) for folder in self._folders):
            raise FastfxError(
                f"external data path {location!r} leaves the model's folder, by a link to {real}"
            )
        with real.open("rb") as file:
            if is_lfs_pointer(file.read(64)):
                raise FastfxError(f"external data file {location!r} {LFS_ADVICE}")
        self.paths |= {path.parent.resolve() / path.name, real}
        return real


def _count(digits: bytes, about: str) -> int:
    if not digits.isdigit() or len(digits) > 18:
        shown = digits[:40].decode(errors="replace")
        raise FastfxError(f"{about} has the invalid external data offset or length {shown!r}")
    return int(digits)


class DataLayout:
    """The contents of a data file that is about to be written.

    It takes the tensors that were external, or with `everything` all that are not small.
    """

    def __init__(self, name: str, everything: bool) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self._name = os.fsencode(name)
        self._everything = everything
        self._offsets: dict[Piece, int] = {}

    def place(self, tensor: StoredTensor) -> bytes | None:
        """Return the fields that refer to a tensor's place here, or None if it stays inline."""
        data = tensor.raw
        if data is None or len(data) < SMALL or not (tensor.external or self._everything):
            return None
        # Tensors that shared their bytes in the input share them in the output.
        if data not in self._offsets:
            padding = bytes(-self.size % _ALIGNMENT)
            self._offsets[data] = self.size + len(padding)
            self.pieces += [padding, data]
            self.size += len(padding) + len(data)
        entries = {
            b"location": self._name,
            b"offset": b"%d" % self._offsets[data],
            b"length": b"%d" % len(data),
        }
        return external_reference(
            [field(_KEY, key) + field(_VALUE, value) for key, value in entries.items()]
        )
