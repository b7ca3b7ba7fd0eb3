"""Freezing a program that `torch.export.save` wrote, from file to file."""

from __future__ import annotations

import io
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from fastfx.errors import FastfxError
from fastfx.files import LFS_ADVICE, Outputs, is_lfs_pointer, temporary_folder
from fastfx.torch.dialect.dialect import name_of
from fastfx.torch.pipeline.check import compare
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.programs import freeze_program
from fastfx.torch.pipeline.report import ProgramReport, nodes_of, report_on, weight_bytes

Progress = Callable[[str, int, int], object]


def freeze_file(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    options: FoldOptions | None = None,
    *,
    skip: Collection[str] = (),
    check: bool | Mapping[str, Any] = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> ProgramReport:
    """Freeze the program in `src`. `dst` appears whole or not at all, and may be `src`.

    Args:
        skip: The names of nodes or operators that stay, in place of `options.skip`.
        check: Write only if the outputs are unchanged on the program's example inputs, or on these
            arrays, by input name.
        progress: Called now and then with a stage, and the work done and to do in it.
    """
    tell = progress or (lambda stage, done, total: None)
    options = options or FoldOptions()
    if skip:
        options = replace(options, skip=lambda node: not _names_of(node).isdisjoint(skip))
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals.
        warnings.filterwarnings("ignore", "No complete tensor")  # Of a part of a storage.
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        tell("reading", 0, 1)
        program, extra_files = _load(src)
        frozen = freeze_program(
            program, options, copy_weights=False, progress=partial(tell, "folding")
        )
        target = stack.enter_context(temporary_folder(None)) / "draft.pt2" if dry_run else dst
        file = stack.enter_context(Outputs()).create(target, like=Path(src))
        with _Writer(file, weight_bytes(frozen), tell) as writer:
            torch.export.save(frozen, cast(BinaryIO, writer), extra_files=extra_files)
        difference = None
        if check is not False:
            tell("checking", 0, 1)
            arrays = None if check is True else check
            difference = compare(program, _load(file.name)[0], arrays)
        sizes = os.path.getsize(src), os.path.getsize(file.name)
    report = report_on(program, frozen, sizes, () if dry_run else (os.fspath(dst),), difference)
    return replace(report, notes=_unmatched_names_note(program, skip))


def _names_of(node: Any) -> set[str]:
    return {node.name, name_of(node.target), str(node.target)}


def _unmatched_names_note(program: ExportedProgram, names: Collection[str]) -> tuple[str, ...]:
    """Say which of the names to skip belong to no node: they may be misspelt."""
    unmatched = sorted(set(names).difference(*map(_names_of, nodes_of(program)))) if names else ()
    return (f"there is no node to skip for {', '.join(map(repr, unmatched))}",) if unmatched else ()


class _Writer(io.RawIOBase):
    """Reports progress, and holds back an error until the block ends.

    PyTorch's archive writer aborts the process if its file raises, as one on a full disk does.
    """

    def __init__(self, file: BinaryIO, expected: int, progress: Progress) -> None:
        self._file, self._expected, self._progress = file, expected, progress
        self._written = 0
        self._error: BaseException | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._attempt(self._file.seek, offset, whence) or 0

    def write(self, data: Any) -> int:
        self._written += len(data)
        self._attempt(self._file.write, data)
        self._attempt(self._progress, "writing", self._written, max(self._written, self._expected))
        return len(data)

    def _attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self._error else function(*args)
        except BaseException as error:
            self._error = error

    def __exit__(self, *_: object) -> None:
        if self._error is not None:
            raise self._error
        self._file.flush()


def _load(path: str | os.PathLike[str]) -> tuple[ExportedProgram, dict[str, Any]]:
    name = os.fspath(path)
    with open(path, "rb") as file:
        if is_lfs_pointer(file.read(64)):
            raise FastfxError(f"{name} {LFS_ADVICE}")
        if not zipfile.is_zipfile(file):
            raise FastfxError(f"{name} is truncated, or was not written by torch.export.save")
        file.seek(0)
        try:
            contents = load_pt2(file)
        except OSError:
            raise
        except Exception as error:
            raise FastfxError(f"{name} {_why_unreadable(error)}") from error
    if list(contents.exported_programs) != ["model"] or contents.aoti_runners:
        raise FastfxError(f"{name} must hold one exported program and no compiled code")
    return contents.exported_programs["model"], contents.extra_files


def _why_unreadable(error: Exception) -> str:
    if missing := re.search(r"failed to resolve (\S+) to an operator", str(error)):
        return (
            f"calls {missing[1]}, which PyTorch does not define: in Python, import the library "
            "that does, and give the loaded program to fastfx.freeze"
        )
    cause = str(error).strip().partition("\n")[0].partition(". ")[0]
    return f"cannot be read by torch.export.load: {cause:.200}"
