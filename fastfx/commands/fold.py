"""Fold the constants of an ONNX model, or freeze a saved PyTorch program (.pt2)."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import json
import sys
import time
from pathlib import Path
from typing import TextIO

from fastfx.errors import FastfxError, require


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="an ONNX model, or a .pt2 file")
    parser.add_argument("output", type=Path, help="where the result goes; it may be the input")
    parser.add_argument(
        "--input-shape",
        action="append",
        default=[],
        type=_input_shape,
        metavar="NAME:1,128",
        help="fix the dimensions of an ONNX input; ? leaves one open; may be repeated",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="write an ONNX result only if onnxruntime finds its outputs unchanged",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    if args.input.suffix.lower() == ".pt2":
        _freeze_program(args)
    else:
        _fold_onnx(args)
    return 0


def _freeze_program(args: argparse.Namespace) -> None:
    if args.check or args.input_shape:
        raise FastfxError("--check and --input-shape are for ONNX models, not for a .pt2 file")
    require("torch")
    from fastfx.torch.freezing import freeze_file

    report = freeze_file(args.input, args.output)
    print(json.dumps(dataclasses.asdict(report), indent=2) if args.json else report)


def _fold_onnx(args: argparse.Namespace) -> None:
    bar = ProgressBar(sys.stderr)
    # The graph lives until the process ends, so looking for garbage in it would only take time.
    gc.disable()
    try:
        from fastfx.onnx import fold_file

        report = fold_file(
            args.input,
            args.output,
            input_shapes=dict(args.input_shape),
            check=args.check,
            progress=bar.show if sys.stderr.isatty() else None,
        )
    finally:
        gc.freeze()
        gc.enable()
        bar.clear()
    if args.json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        # The work is done: a name that this terminal cannot show is no reason to fail now.
        text = f"{report}\nwrote {' and '.join(report.files)}"
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))


def _input_shape(text: str) -> tuple[str, list[int | None]]:
    name, _, sizes = text.rpartition(":")  # A name may hold colons itself, as in "input:0".
    try:
        shape = [None if size.strip() == "?" else int(size) for size in sizes.split(",") if sizes]
    except ValueError:
        name = ""
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and sizes, as in ids:1,128")
    return name, shape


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
