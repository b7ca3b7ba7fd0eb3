"""The list of onnxscript's translations, which each ONNX export asks for anew."""

from typing import Any

from onnxscript._framework_apis.torch_2_5 import _OnnxFunctionMeta
from onnxscript.function_libs.torch_lib import registration


def translations() -> list[Any]:
    """List the registered functions. onnxscript parses the source of each to learn its domain."""
    from onnxscript.function_libs.torch_lib import ops  # noqa: F401 - it registers them

    return [
        _OnnxFunctionMeta(
            qualified_name=name,
            function=function,
            domain=function.opset.domain,
            name=function.name,
            is_complex=is_complex,
        )
        for name, entry in registration.default_registry.items()
        if not name.startswith("internal::")
        for is_complex, functions in ((False, entry.overloads), (True, entry.complex))
        for function in functions
    ]
