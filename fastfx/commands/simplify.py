"""Fold, rewrite, merge and prune an ONNX model or a saved PyTorch program (.pt2)."""

from __future__ import annotations

import argparse
from functools import partial

from fastfx.commands import fold, options
from fastfx.errors import require


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_arguments(parser)
    add = parser.add_argument_group("rewrite rules").add_argument
    add("--exact", action="store_true", help="use only the rules that keep every bit")
    add(
        "--skip-rules",
        **options.several_names(),
        help="built-in rules not to use, as the report names them",
    )


def run(args: argparse.Namespace) -> int:
    chosen = {"exact": args.exact, "skip_rules": args.skip_rules}
    if fold.is_program(args):
        require("torch")
        from fastfx.torch.simplifying import simplify_options

        return fold.run_program(args, **simplify_options(**chosen))
    from fastfx.onnx import simplify_file

    return fold.run_onnx(args, partial(simplify_file, **chosen))
