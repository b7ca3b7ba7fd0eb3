"""NumPy kernels for the operators of ONNX's default domain, one family a module.

A kernel gives the result that the spec defines, or declines: where the spec leaves a result open,
or runtimes are known to differ, the node is better left to the runtime. Nothing here imports
``onnx`` or writes to an input.
"""

from fastfx.onnx.kernels import (  # noqa: F401  (importing a family registers its kernels)
    activations,
    arithmetic,
    casts,
    creation,
    indexing,
    logic,
    losses,
    matrix,
    movement,
    normalization,
    ordering,
    reductions,
    resize,
    shapes,
    spatial,
    transcendental,
)
from fastfx.onnx.kernels.registry import NEWEST_OPSET, OLDEST_OPSET, Declined, Kernel, find

__all__ = ["NEWEST_OPSET", "OLDEST_OPSET", "Declined", "Kernel", "find"]
