"""The `torch.backends` entry point, which carries FASTFX=1 into every process that imports torch.

It runs for everybody who has fastfx in their environment, and an exception here would break
`import torch`, so it imports nothing else until it is asked to.
"""

import os
import sys

VARIABLE = "FASTFX"


def is_requested() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


def autoload() -> None:
    if not is_requested():
        return
    try:
        from fastfx.torch.dropin.switch import install_by_default

        install_by_default()
    except Exception as error:
        print(f"fastfx stays off although {VARIABLE} is set: {error!r}", file=sys.stderr)
