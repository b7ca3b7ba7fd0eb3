"""The errors that fastfx raises on purpose."""

import importlib
from types import ModuleType


class FastfxError(Exception):
    """Something that a user can put right, with a message that names the cause."""


def require(extra: str) -> ModuleType:
    """Import the package of an extra, "torch" or "onnx", or say how to install it."""
    try:
        return importlib.import_module(extra)
    except ModuleNotFoundError as error:
        if error.name != extra:
            raise
        message = f'this needs {extra}: run pip install ".[{extra}]" in the fastfx checkout'
        raise FastfxError(message) from None
