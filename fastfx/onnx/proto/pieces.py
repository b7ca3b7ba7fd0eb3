"""Represent output as a list of pieces: bytes, or objects that yield their bytes when written.

So a message's length is known, and it can be written, without its ever being in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import IO, Protocol


class Deferred(Protocol):
    """Bytes that are still in a file, or still to be computed."""

    def __len__(self) -> int: ...

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the bytes a part at a time."""

    def read(self) -> bytes:
        """Return all the bytes."""


Piece = bytes | Deferred


def join(pieces: list[Piece]) -> bytes:
    """Return the pieces as one string of bytes."""
    return b"".join([piece if isinstance(piece, bytes) else piece.read() for piece in pieces])


def write(pieces: list[Piece], file: IO[bytes], written: Callable[[int], object]) -> None:
    """Write pieces to a binary file, telling `written` the size of each chunk of a long one."""
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            for chunk in piece.chunks():
                written(file.write(chunk))
