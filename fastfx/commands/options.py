"""The arguments that `fastfx fold` and `fastfx simplify` share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fastfx.errors import FastfxError

_EXAMPLES = """examples:
  %(prog)s model.onnx out.onnx --check
  %(prog)s model.onnx --dry-run
  %(prog)s model.onnx out.onnx --dim batch=1 sequence=128
  %(prog)s model.onnx out.onnx --input-shape ids:1,128 mask:1,128
  %(prog)s model.onnx encoder.onnx --outputs hidden --strip-metadata
  %(prog)s decoder.onnx out.onnx --check-inputs inputs.npz
  %(prog)s program.pt2 out.pt2"""

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_ONNX_ONLY = ("dim", "input_shape", "outputs", "constant_initializers", "strip_metadata")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the files, the options and the examples."""
    parser.usage, parser.epilog = "%(prog)s INPUT OUTPUT [options]", _EXAMPLES
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.set_defaults(usage_error=parser.error)
    add = parser.add_argument
    for name, text in (
        ("INPUT", "an ONNX model, or a .pt2 file"),
        ("OUTPUT", "where the result goes; it may be the input"),
    ):
        # `files` counts them, since they may also follow an option that takes several words.
        add("files", action="append", type=Path, metavar=name, help=text).required = False
    add(
        "--size-limit",
        type=_byte_count,
        metavar="BYTES",
        help="the bytes that a constant may add, as in 4096 or 2MB",
    )
    add("--skip", **several_names(), help="operator types or nodes that stay as they are")
    add("--check", action="store_true", help="write the result only if its outputs are unchanged")
    add(
        "--check-inputs",
        type=Path,
        metavar="FILE.npz",
        help="--check on these arrays, saved by numpy.savez under the inputs' names",
    )
    add("--dry-run", action="store_true", help="print the report and write nothing")
    add("--json", action="store_true", help="print the whole report as JSON")

    add = parser.add_argument_group("options for ONNX models").add_argument
    add("--dim", **_several(_dimensions, "NAME=SIZE"), help="fix named dimensions everywhere")
    add(
        "--input-shape",
        **_several(_input_shape, "NAME:1,128"),
        help="fix inputs' dimensions, and all others of the same names; ? leaves one open",
    )
    add(
        "--outputs",
        **several_names(),
        help="keep only these outputs, or cut the graph at these values",
    )
    add(
        "--constant-initializers",
        action="store_true",
        help="fold weights that are also listed as inputs, and drop those inputs",
    )
    add(
        "--strip-metadata",
        action="store_true",
        help="drop stack traces, doc strings and other metadata from nodes",
    )


def files(args: argparse.Namespace) -> tuple[Path, Path]:
    """Return the input and the output, which in a dry run may be left to be the input."""
    given = args.files or []
    if len(given) != 2 and not (args.dry_run and len(given) == 1):
        args.usage_error(f"give an input and an output, not {' '.join(map(str, given)) or 'none'}")
    return given[0], given[-1]


def onnx_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for `fold_file` or `simplify_file`."""
    return {
        "input_shapes": _without_conflicts("--input-shape", args.input_shape),
        "dims": _without_conflicts("--dim", args.dim),
        "outputs": args.outputs or None,
        "constant_initializers": args.constant_initializers,
        "size_limit": args.size_limit,
        "skip": args.skip,
        "strip_metadata": args.strip_metadata,
        "check": check_inputs(args),
        "dry_run": args.dry_run,
    }


def refuse_onnx_options(args: argparse.Namespace) -> None:
    """Raise if an option was given that means nothing for a saved PyTorch program."""
    for name in _ONNX_ONLY:
        if getattr(args, name):
            raise FastfxError(f"--{name.replace('_', '-')} is for ONNX models, not for a .pt2 file")


def check_inputs(args: argparse.Namespace) -> bool | dict[str, Any]:
    """Return the arrays of `--check-inputs`, or else whether to check."""
    if args.check_inputs is None:
        return bool(args.check)
    import zipfile

    import numpy as np

    with args.check_inputs.open("rb") as file:
        try:
            return dict(np.lib.npyio.NpzFile(file))
        except (ValueError, zipfile.BadZipFile) as error:
            problem = f"it must hold arrays as numpy.savez(file, name=array) writes them: {error}"
            raise FastfxError(f"{args.check_inputs}: {problem}") from None


def _without_conflicts(option: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise FastfxError(f"{option} gives {name!r} both {found[name]} and {value}")
    return found


def several_names() -> dict[str, Any]:
    """Return the keywords of `add_argument` for an option that takes a list of names."""
    return _several(_names, "NAME")


def _several(parse: Callable[[str], list[Any]], metavar: str) -> dict[str, Any]:
    return {"action": _Several, "nargs": "+", "const": parse, "default": [], "metavar": metavar}


class _Several(argparse.Action):
    """Collects what `const` parses out of each word, and hands on the files that follow them."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        for position, word in enumerate(values):
            try:
                parsed = self.const(word)
            except ValueError as error:
                if position == 0 or len(namespace.files or ()) >= 2:
                    raise argparse.ArgumentError(self, f"{word!r} {error}") from None
                namespace.files = [*(namespace.files or ()), Path(word)]
            else:
                setattr(namespace, self.dest, getattr(namespace, self.dest) + parsed)


def _names(text: str) -> list[str]:
    if text.lower().endswith((".onnx", ".pt2")):
        raise ValueError("is a file, and not a name")
    return [name.strip() for name in text.split(",") if name.strip()]


def _dimensions(text: str) -> list[tuple[str, int]]:
    matches = [re.fullmatch(r"\s*(.+?)\s*=\s*(\d+)\s*", item) for item in text.split(",")]
    if not all(matches):
        raise ValueError("is not a name and a size, as in batch=1")
    return [(match[1], int(match[2])) for match in matches if match]


def _input_shape(text: str) -> list[tuple[str, list[int | None]]]:
    # A name may hold colons itself, as in "input:0". A model's only input needs no name.
    match = re.fullmatch(r"(?:(.+):)?((?:\s*(?:-?\d+|\?)\s*(?:,|$))*)", text)
    if not text or match is None:
        raise ValueError("is not a name and sizes, as in ids:1,128")
    sizes = [size.strip() for size in match[2].split(",") if size]
    return [(match[1] or "", [None if size == "?" else int(size) for size in sizes])]


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]i?|)b?", re.sub("[,_]", "", text.lower()))
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, as in 4096 or 2MB")
    return int(float(match[1]) * _UNITS[match[2]])
