"""Represent output as a list of pieces: bytes, or objects that yield their bytes when written.

So a message's length is known, and it can be written, without its ever being in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from queue import Queue
from threading import Thread
from typing import IO, Protocol

_BATCH_BYTES = 1 << 20
_BATCHES_AHEAD = 2

Chunk = bytes | memoryview


class Deferred(Protocol):
    """Bytes that are still in a file, or still to be computed."""

    def __len__(self) -> int: ...

    def chunks(self) -> Iterator[Chunk]:
        """Yield the bytes a part at a time."""

    def read(self) -> bytes:
        """Return all the bytes."""


Piece = bytes | Deferred


def join(pieces: list[Piece]) -> bytes:
    """Return the pieces as one string of bytes."""
    return b"".join([piece if isinstance(piece, bytes) else piece.read() for piece in pieces])


def write(pieces: list[Piece], file: IO[bytes], written: Callable[[int], object]) -> None:
    """Write pieces to a binary file, telling `written` the size of each batch.

    A second thread writes each batch while this one reads or computes the next.
    """
    batches: Queue[list[Chunk] | None] = Queue(_BATCHES_AHEAD)
    errors: list[BaseException] = []

    def drain() -> None:
        while (batch := batches.get()) is not None:
            try:
                file.writelines(() if errors else batch)
            except BaseException as error:
                errors.append(error)

    thread = Thread(target=drain, name="fastfx writer", daemon=True)
    thread.start()
    try:
        for batch, size in _batches(pieces):
            if errors:
                break
            batches.put(batch)
            written(size)
    finally:
        batches.put(None)
        thread.join()
    if errors:
        raise errors[0]


def _batches(pieces: list[Piece]) -> Iterator[tuple[list[Chunk], int]]:
    """Yield the pieces' bytes in lists of about `_BATCH_BYTES`, each with its size."""
    batch: list[Chunk] = []
    size = 0
    for piece in pieces:
        for chunk in (piece,) if isinstance(piece, bytes) else piece.chunks():
            batch.append(chunk)
            if (size := size + len(chunk)) >= _BATCH_BYTES:
                yield batch, size
                batch, size = [], 0
    yield batch, size
