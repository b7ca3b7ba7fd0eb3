"""NumPy kernels for the operators of ONNX's default domain, one kind of operator a module.

A kernel gives the result that the spec defines, or declines: where the spec leaves a result open,
or runtimes are known to differ, the node is better left to the runtime. Nothing here imports
``onnx`` or writes to an input.
"""

from fastfx.onnx.kernels.catalog import find
from fastfx.onnx.kernels.registry import NEWEST_OPSET, OLDEST_OPSET, Declined, Kernel

__all__ = ["NEWEST_OPSET", "OLDEST_OPSET", "Declined", "Kernel", "find"]
