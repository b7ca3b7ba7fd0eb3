"""The errors that fastfx raises on purpose."""

import importlib
from types import ModuleType


class FastfxError(Exception):
    """A failure whose message names its cause. The command line prints it as one line."""


class GraphError(FastfxError, RuntimeError):
    """A graph is malformed, or an edit would make it so."""


class VerificationError(FastfxError):
    """Under `install(verify=True)`, a fast path and PyTorch's own code gave different results."""


class MissingExtraError(FastfxError, ImportError):
    """An optional dependency is needed and is not installed."""


def require(extra: str) -> ModuleType:
    """Import `torch` or `onnx`, or say how to install it."""
    try:
        return importlib.import_module(extra)
    except ModuleNotFoundError as error:
        if error.name != extra:
            raise
        raise MissingExtraError(
            f"this needs {extra}, which is not installed: run `pip install {extra}`, "
            f'or `pip install ".[{extra}]"` in a clone of fastfx',
            name=extra,
        ) from None
