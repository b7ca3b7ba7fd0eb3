"""The `torch.backends` entry point, which carries FASTFX=1 into every process that imports torch.

It runs for everybody who has fastfx in their environment, and an exception here would break
`import torch`, so it imports nothing else until it is asked to.
"""

import os
import sys

VARIABLE = "FASTFX"
SKIP_VARIABLE = "FASTFX_SKIP"
REPORT_VARIABLE = "FASTFX_REPORT"


def _request() -> str:
    return os.environ.get(VARIABLE, "").strip().lower()


def is_requested() -> bool:
    return _request() in ("1", "true", "yes", "on", "verify")


def wants_verification() -> bool:
    return _request() == "verify"


def skipped() -> frozenset[str]:
    """Return the names of the parts that the environment keeps off."""
    return frozenset(filter(None, map(str.strip, os.environ.get(SKIP_VARIABLE, "").split(","))))


def obstacle() -> str | None:
    """Say why `import torch` would not call `autoload` here, or return None."""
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
        if os.environ.pop(REPORT_VARIABLE, None):  # Taken out, so that children stay quiet.
            from fastfx.torch.dropin.profiler import report_at_exit

            report_at_exit()
    except Exception as error:
        print(f"fastfx stays off although {VARIABLE} is set: {error!r}", file=sys.stderr)
