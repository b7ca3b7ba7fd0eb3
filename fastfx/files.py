"""Output files that appear whole or not at all, and checks on files' formats."""

from __future__ import annotations

import errno
import os
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import BinaryIO

from fastfx.errors import FastfxError

LFS_ADVICE = "is a Git LFS pointer, not the file itself: fetch it with `git lfs pull`"

# Programs choose a reader by these. The onnx package takes the last row for its text formats.
_FORMAT_SUFFIXES = """
    .onnx .ort .pt2 .pt .pth .pte .ckpt .pkl .safetensors .gguf .npy .npz .h5 .keras .tflite .engine
    .plan .trt .mlmodel .mlpackage .xml .zip .gz .tar .txt
    .json .onnxjson .onnxtxt .onnxtext .pbtxt .prototxt .textproto .txtpb
""".split()  # noqa: SIM905
_TERMINATION = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def is_lfs_pointer(start: bytes) -> bool:
    """Tell whether a file's first bytes are those that Git LFS leaves in place of its content."""
    return start.startswith(b"version https://git-lfs")


def refuse_other_format(source: Path, target: Path, suffix: str) -> None:
    """Raise if the output's extension names another format than `suffix`, which the input has."""
    asked = target.suffix.lower()
    if asked in _FORMAT_SUFFIXES and asked not in (suffix, source.suffix.lower()):
        raise FastfxError(
            f"{target}: the output is in {suffix} format, like the input, and cannot be a {asked} "
            f"file; name it {target.with_suffix(suffix).name}"
        )


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Let SIGTERM and SIGHUP leave the block as an exception would, and only then end the process.

    A signal that the program handles or ignores is left to it.
    """
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second signal must not cut the clean-up short.
            raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _TERMINATION if is_main and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, unwind)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def temporary_folder(parent: Path | None) -> Iterator[Path]:
    """Make a hidden folder that goes when the block ends, also by SIGTERM or SIGHUP."""
    with _unwinding_on_termination(), tempfile.TemporaryDirectory("", ".fastfx-", parent) as folder:
        yield Path(folder)


class Outputs:
    """Files that take their names together when the block ends, or leave no trace if it raises.

    ```python
    with Outputs() as outputs:
        outputs.create("model.bin").write(data)
    ```

    The files belong in one folder, and are written under their own names in a hidden one inside
    it, where they can be tried out together. A destination that is a symbolic link is replaced,
    not written through: its target may be a cache's shared blob. SIGTERM and SIGHUP remove the
    hidden folder before they end the process.
    """

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._hidden = f".fastfx-{os.urandom(6).hex()}"
        self._cleanup = ExitStack()

    def create(
        self, path: str | os.PathLike[str], like: Path | None = None, supersedes: bool = False
    ) -> BinaryIO:
        """Open a file that will become `path`. The first file created is the last to appear.

        It keeps the permissions and group of the file that it replaces, or of `like` if it
        `supersedes` that. Otherwise it is open to no one to whom `like` is closed.
        """
        draft = _Draft(Path(path), self._hidden)
        self._drafts.append(draft)
        file = draft.open()
        draft.set_permissions(like, supersedes)
        return file

    def __enter__(self) -> Outputs:
        self._cleanup.enter_context(_unwinding_on_termination())
        self._cleanup.callback(self._discard)  # Again, should a signal interrupt it in `__exit__`.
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
            with self._cleanup:
                self._discard()

    def _discard(self) -> None:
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
            self.temporary.parent.mkdir(0o700, exist_ok=True)
            self.file = self.temporary.open("xb")
        except OSError as error:
            error.filename = str(self.path)
            raise
        return self.file

    def set_permissions(self, like: Path | None, supersedes: bool) -> None:
        if self.path.is_file() and not self.path.is_symlink():
            like, supersedes = self.path, True
        if like is None:
            return
        old = like.stat()
        mode = old.st_mode if supersedes else (old.st_mode | 0o600) & self.temporary.stat().st_mode
        # Some file systems have no permissions, and a user may not be in the old file's group.
        with suppress(PermissionError):
            self.temporary.chmod(stat.S_IMODE(mode))
            if supersedes and hasattr(os, "chown"):
                os.chown(self.temporary, -1, old.st_gid)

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
