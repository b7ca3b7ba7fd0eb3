"""Show what fastfx accelerates in the installed torch, and why anything else stays off."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import warnings

from fastfx import autoload
from fastfx.errors import require


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from fastfx.torch.dropin import install, status
    from fastfx.torch.dropin.catalog import all_parts

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The table gives the same reasons.
        require("torch")
        with install():
            for module in sorted({module for part in all_parts() for module in part.upstream}):
                with contextlib.suppress(ImportError):  # Its parts are then listed as off.
                    importlib.import_module(module)
            # What was handed over here says nothing about the user's program.
            report = dataclasses.replace(status(), handovers={}, reasons={})
    if args.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
        return 0
    print(f"With the switch on, under torch {report.torch_version}:")
    print(report.table())
    if not autoload.is_requested():
        print(f"Turn it on with {autoload.VARIABLE}=1, fastfx run or fastfx.install().")
    elif obstacle := autoload.obstacle():
        print(f"{autoload.VARIABLE} is set, but {obstacle}.")
    else:
        print(f"{autoload.VARIABLE} is set, so the switch is on in this environment.")
    return 0
