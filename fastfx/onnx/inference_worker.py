"""Run the onnx package's shape inference from standard input to standard output.

This is a script, whose argument is the package's folder. It loads only the package's compiled
module, because importing all of `onnx` takes longer than most folds do.
"""

import sys
from importlib.machinery import ExtensionFileLoader, PathFinder


def main(folder: str) -> None:
    spec = PathFinder.find_spec("onnx.onnx_cpp2py_export", [folder])
    assert spec is not None and isinstance(spec.loader, ExtensionFileLoader)
    compiled = spec.loader.create_module(spec)
    spec.loader.exec_module(compiled)
    model = sys.stdin.buffer.read()
    check_type, strict, propagate_data = False, False, True
    inferred = compiled.shape_inference.infer_shapes(model, check_type, strict, propagate_data)
    sys.stdout.buffer.write(inferred)


if __name__ == "__main__":
    main(sys.argv[1])
