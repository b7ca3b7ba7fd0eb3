"""Fold the constants of an ONNX model, or freeze a saved PyTorch program (.pt2)."""

from __future__ import annotations

import argparse
import gc
import json
from collections.abc import Callable
from typing import Any

from fastfx.commands import console, options
from fastfx.errors import require
from fastfx.files import refuse_other_format


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if is_program(args):
        return run_program(args)
    from fastfx.onnx import fold_file

    return run_onnx(args, fold_file)


def is_program(args: argparse.Namespace) -> bool:
    """Tell whether the input is a saved PyTorch program, and refuse what does not go with one."""
    source, target = options.files(args)
    if source.suffix.lower() != ".pt2":
        return False
    options.refuse_onnx_options(args)
    refuse_other_format(source, target, ".pt2")
    return True


def run_program(args: argparse.Namespace, **fold_options: Any) -> int:
    """Freeze a saved program, with any further `FoldOptions`, and print the report."""
    console.reserve_standard_descriptors()
    require("torch")
    from fastfx.torch.pipeline.files import freeze_file
    from fastfx.torch.pipeline.options import FoldOptions

    if args.size_limit is not None:
        fold_options["size_limit"] = args.size_limit
    keywords = {"skip": args.skip, "check": options.check_inputs(args), "dry_run": args.dry_run}
    return run_on_files(args, freeze_file, options=FoldOptions(**fold_options), **keywords)


def run_onnx(args: argparse.Namespace, function: Callable[..., Any]) -> int:
    """Run `fold_file`, or a function that takes the same, and print its report."""
    # The graph lives until the process ends, so looking for garbage in it would only take time.
    gc.disable()
    try:
        return run_on_files(args, function, **options.onnx_options(args))
    finally:
        gc.freeze()
        gc.enable()


def run_on_files(args: argparse.Namespace, function: Callable[..., Any], **keywords: Any) -> int:
    """Call `function(input, output, progress=..., **keywords)`, and print the report it returns."""
    console.reserve_standard_descriptors()
    with console.progress_bar() as progress:
        report = function(*options.files(args), progress=progress, **keywords)
    if args.json:
        console.show(json.dumps(report.as_dict(), indent=2))
    else:
        written = " and ".join(report.files) or "nothing: this was a dry run"
        console.show(f"{report}\nwrote {written}")
    return 0
