"""The `fastfx` command."""

import argparse
import sys
from collections.abc import Sequence

from fastfx import __version__
from fastfx.commands import fold, run, simplify, status
from fastfx.errors import FastfxError

_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastfx", description="Fold saved models, or run a program on compiled torch.fx."
    )
    parser.add_argument("--version", action="version", version=f"fastfx {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (simplify, fold, run, status):
        description = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=description.partition("\n")[0],
            description=description,
        )
        module.configure(command)
        command.set_defaults(command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return int(args.command(args))
    except (FastfxError, OSError) as error:
        print(f"fastfx: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fastfx: interrupted", file=sys.stderr)
        return _INTERRUPTED
