"""What the commands show: a progress bar, and a report that cannot make finished work fail."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO


def reserve_standard_descriptors() -> None:
    """Point closed standard streams at the null device.

    Otherwise the output file would get one's number, and a library's warning would land in it.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def show(text: str) -> None:
    """Print to a standard output that may be closed, or lack some of the characters."""
    if sys.stdout is None:
        return
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    """Give the function that shows progress, or None if there is no terminal to show it on."""
    bar = ProgressBar(sys.stderr)
    try:
        yield bar.show if sys.stderr is not None and sys.stderr.isatty() else None
    finally:
        bar.clear()


class ProgressBar:
    """One line of a terminal, which appears only once the work has taken a while."""

    DELAY = 0.5
    INTERVAL = 0.1
    WIDTH = 30

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._due = time.monotonic() + self.DELAY
        self._length = 0

    def show(self, stage: str, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + self.INTERVAL
            share = done / max(total, 1)
            self._draw(f"{stage} [{'#' * int(share * self.WIDTH):{self.WIDTH}}] {share:.0%}")

    def clear(self) -> None:
        if self._length:
            self._draw("")

    def _draw(self, line: str) -> None:
        print(f"{line:{self._length}}", end="\r", file=self._stream, flush=True)
        self._length = len(line)
