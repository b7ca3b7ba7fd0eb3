"""Run the onnx package's shape inference on each model that comes in, and send back the result.

Both are marshalled bytes, and a failure is a string.

This is a script, whose argument is the package's folder. It loads only the package's compiled
module, because importing all of `onnx` takes longer than most folds do.
"""

import marshal
import sys
from importlib.machinery import ExtensionFileLoader, PathFinder


def main(folder: str) -> None:
    spec = PathFinder.find_spec("onnx.onnx_cpp2py_export", [folder])
    assert spec is not None and isinstance(spec.loader, ExtensionFileLoader)
    compiled = spec.loader.create_module(spec)
    spec.loader.exec_module(compiled)
    infer = compiled.shape_inference.infer_shapes
    check_type, strict, propagate_data = False, False, True
    while True:  # The end of the input raises EOFError, which ends the process.
        model = marshal.load(sys.stdin.buffer)
        try:
            answer = infer(model, check_type, strict, propagate_data)
        except Exception as error:
            answer = str(error)
        marshal.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(sys.argv[1])
