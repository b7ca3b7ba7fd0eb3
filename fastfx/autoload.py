"""The `torch.backends` entry point, which carries FASTFX=1 into every process that imports torch.

It runs for everybody who has fastfx in their environment, and an exception here would break
`import torch`, so it imports nothing else until it is asked to.
"""

import os
import sys

VARIABLE = "FASTFX"


def is_requested() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


def obstacle() -> str | None:
    """Why `import torch` would not call `autoload` in this environment, if it would not."""
    from importlib.metadata import entry_points

    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "TORCH_DEVICE_BACKEND_AUTOLOAD keeps torch from loading fastfx"
    if not entry_points(group="torch.backends", name="fastfx"):
        return "torch cannot find fastfx, because it was not installed with pip"
    return None


def autoload() -> None:
    if not is_requested():
        return
    try:
        from fastfx.torch.dropin.switch import install_by_default

        install_by_default()
    except Exception as error:
        print(f"fastfx stays off although {VARIABLE} is set: {error!r}", file=sys.stderr)
