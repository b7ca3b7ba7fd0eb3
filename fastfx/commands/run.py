"""Run a Python program, and its child processes, with torch.fx running on fastfx."""

import argparse
import os
import subprocess
import sys

from fastfx import autoload
from fastfx.errors import FastfxError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--report] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "--report",
        action="store_true",
        help="at the end, print where the time went and what was handed over to PyTorch",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT | MODULE",
        help="what to run, followed by its own arguments",
    )


def run(args: argparse.Namespace) -> int:
    if not args.program:
        raise FastfxError("name a script to run, or a module after -m")
    if obstacle := autoload.obstacle():
        raise FastfxError(f"{obstacle}; call fastfx.install() in the program instead")
    # A new interpreter gives the program the argv, path, signals and exit status it always has.
    command = [sys.executable, *(["-m"] if args.is_module else []), *args.program]
    environment = dict(os.environ)
    if not autoload.is_requested():
        environment[autoload.VARIABLE] = "1"
    if args.report:
        environment[autoload.REPORT_VARIABLE] = "1"
    if sys.platform == "win32":  # There `exec` returns to the shell at once.
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
