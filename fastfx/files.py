"""Output files that appear whole or not at all."""

from __future__ import annotations

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import BinaryIO


class Outputs:
    """Files that take their names together when the block ends, or leave no trace if it raises.

    ```python
    with Outputs() as outputs:
        outputs.create("model.bin").write(data)
    ```

    The files belong in one folder, and are written under their own names in a hidden one inside
    it, where they can be tried out together. A destination that is a symbolic link is replaced,
    not written through: its target may be a cache's shared blob.
    """

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._hidden = f".fastfx-{os.urandom(6).hex()}"

    def create(self, path: str | os.PathLike[str]) -> BinaryIO:
        """Open a file that will become ``path``. The first file created is the last to appear."""
        draft = _Draft(Path(path), self._hidden)
        self._drafts.append(draft)
        return draft.open()

    def __enter__(self) -> Outputs:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is not None:
                self._blame_destination(error)
            elif self._drafts:
                self._commit()
        except OSError as failure:
            self._blame_destination(failure)
            raise
        finally:
            for draft in self._drafts:
                draft.discard()

    def _commit(self) -> None:
        """Move the companions into place, then the main file, which makes them all count."""
        for draft in self._drafts:
            draft.close()
        main, *companions = self._drafts
        try:
            for companion in companions:
                companion.swap_in()
            os.replace(main.temporary, main.path)
        finally:
            # Ask the file system what happened: Ctrl-C can arrive between any two steps.
            committed = not main.temporary.exists()
            for companion in companions:
                companion.settle(keep=committed)

    def _blame_destination(self, error: BaseException) -> None:
        """Give a path to the errors of `write`, which have none."""
        no_room = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if self._drafts and isinstance(error, OSError) and error.errno in no_room:
            error.filename = str(self._drafts[0].path)


class _Draft:
    """One file in the making."""

    def __init__(self, path: Path, hidden: str) -> None:
        if path.exists() and not path.is_file():
            code = errno.EISDIR if path.is_dir() else errno.EINVAL
            raise OSError(code, "The output must be a regular file", str(path))
        self.path = path
        self.temporary = path.parent / hidden / path.name
        self.previous = self.temporary.with_name(os.urandom(6).hex())
        self.file: BinaryIO | None = None

    def open(self) -> BinaryIO:
        try:
            self.temporary.parent.mkdir(exist_ok=True)
            self.file = self.temporary.open("xb")
        except OSError as error:
            error.filename = str(self.path)
            raise
        if self.path.is_file() and not self.path.is_symlink():
            shutil.copymode(self.path, self.temporary)
        return self.file

    def close(self) -> None:
        assert self.file is not None
        if not self.file.closed and self.path.exists():
            # An old file is about to go, so the new one must survive a power cut.
            self.file.flush()
            os.fsync(self.file.fileno())
        self.file.close()

    def swap_in(self) -> None:
        with suppress(FileNotFoundError):
            os.replace(self.path, self.previous)
        os.replace(self.temporary, self.path)

    def settle(self, keep: bool) -> None:
        """Make `swap_in` final, or undo as much of it as was done."""
        if keep:
            self.previous.unlink(missing_ok=True)
        elif os.path.lexists(self.previous):
            os.replace(self.previous, self.path)
        elif not self.temporary.exists():
            self.path.unlink()

    def discard(self) -> None:
        if self.file is not None:
            with suppress(OSError):  # Closing flushes, which fails again on a full disk.
                self.file.close()
        with suppress(OSError):
            self.temporary.unlink()
        with suppress(OSError):  # The last of the drafts succeeds.
            self.temporary.parent.rmdir()
